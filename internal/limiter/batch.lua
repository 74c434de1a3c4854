-- Runs a batch: reads every key once, and applies the operations in order. batch.go describes
-- the arguments, and batch_reply.go the reply.

readsKeys = true

local call = redis.call

-- Without keepUntil, the key's expiry stays.
local function write(values, k, value, keepUntil)
  if value == '' then
    if values[k] then call('DEL', KEYS[k]) end
  elseif keepUntil then
    call('SET', KEYS[k], value, 'PX', string.format('%d', (keepUntil > now and keepUntil - now or 0) / MILLISECOND + 2))
  elseif #value == #values[k] then
    call('SETRANGE', KEYS[k], '0', value) -- which is cheaper
  else
    call('SET', KEYS[k], value, 'KEEPTTL')
  end
  values[k] = value
end

-- Writes what Go has decided, if the keys are as it read them. If not, it latches them, so
-- that no other call changes them before its next try.
local function rewrite(values, sized, ops, p, keys, arg)
  local token, latchFor, first = read(REWRITING, ops, p)
  local same, free = true, true
  for i = 0, keys - 1 do
    local k = read(REWRITTEN_KEY, ops, first + i * REWRITTEN_KEY_SIZE)
    local value = values[k] or ''
    same, sized[k] = same and value == ARGV[arg + 2 * i], true
    if #value >= LATCH_SIZE and string.byte(value) == LATCHED then
      local _, whose, latchEnd = read(LATCH, value)
      free = free and (whose == token or latchEnd <= now)
    end
    free = free and sub(value, 1, #MOVED) ~= MOVED
  end
  for i = 0, (same or free) and keys - 1 or -1 do
    local k, ending = read(REWRITTEN_KEY, ops, first + i * REWRITTEN_KEY_SIZE)
    local value = values[k] or ''
    if not same then
      ending = value == '' and now + latchFor
      if #value >= LATCH_SIZE and string.byte(value) == LATCHED then value = sub(value, LATCH_SIZE + 1) end
      write(values, k, pack(LATCH, LATCHED, token, now + latchFor) .. value, ending)
    elseif value ~= ARGV[arg + 2 * i + 1] then
      write(values, k, ARGV[arg + 2 * i + 1], ending > 0 and ending)
    end
  end
  return same
end

local function run(time, values)
  now = time
  local ops, p, pcall = ARGV[2], 1, pcall
  local index, exceptions = 0, {}
  local sized = {} -- the keys whose value may not say how long it is
  local staged, n, failed = {}, 0, false -- a call's changes, until all of its rules have room

  while p < #ops do
    local size, action, flags, k, times, limits, balances, rule, cost, records = read(OPERATION, ops, p)
    local wanted, ok, value, ending, done = cost * times, false, nil, nil, nil
    local stored = values[k]
    if stored and #stored == LONE_WINDOW_SIZE and action <= RESERVE and limits == 1 and balances == 0 and cost > 0 and limitAt[rule] then
      value = addToWindow(stored, limitAt[rule], wanted, action == RESERVE)
    end
    if value and not failed then
      ok, done = true, wanted
    elseif action < READ and not failed then
      ok, value, ending, done = pcall(change, stored or '', action, rule, limits, cost, wanted, ops, records, balances > 0)
      if ok and not value and done and cost > 0 and done >= cost then -- some of several equal calls fit
        value, ending, done = change(stored or '', action, rule, limits, cost, done - done % cost, ops, records, balances > 0)
      end
    end

    if ok and value and done == wanted and flags == LAST and n == 0 then
      write(values, k, value, ending)
      if value == '' then sized[k] = true end
    else
      if action == REWRITE then
        wanted, done = 1, rewrite(values, sized, ops, records, k, times) and 1
      elseif ok and value then
        staged[n + 1], staged[n + 2], staged[n + 3], n = k, value, ending, n + 3
      else
        done, sized[k] = nil, true
      end
      if done ~= wanted and not failed then
        exceptions[#exceptions + 1] = pack(EXCEPTION, index, done and 1 or 0, done or 0)
        failed = not done and flags < SHADOW
      end
      if flags % SHADOW == LAST then
        for i = 1, n, 3 do
          if failed or staged[i + 1] == '' then sized[staged[i]] = true end
          if not failed then write(values, staged[i], staged[i + 1], staged[i + 2]) end
        end
        n, failed = 0, false
      end
    end
    index, p = index + 1, p + size
  end

  for k in pairs(sized) do
    local value = values[k] or ''
    values[k] = pack(SIZED, 0, #value, value)
  end
  values[1] = pack(REPLY, now, #exceptions) .. table.concat(exceptions)
  return table.concat(values)
end
