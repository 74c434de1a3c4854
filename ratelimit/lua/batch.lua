-- Runs a batch: reads every key once, applies the operations in order, and writes each
-- changed key once. batch.go describes the arguments and the reply.

readsKeys = true

-- Writes what Go has decided, if the keys are as it read them. If not, it latches them, so
-- that no other call changes them before its next try.
local function rewrite(values, keepUntil, ops, p, keys, arg)
  local token, latchFor, first = read(REWRITING, ops, p)
  local same, free = true, true
  for i = 0, keys - 1 do
    local value = values[read(REWRITTEN_KEY, ops, first + i * REWRITTEN_KEY_SIZE)] or ''
    same = same and value == ARGV[arg + 2 * i]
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
      if value == '' then ending = now + latchFor else ending = keepUntil[k] or false end
      if #value >= LATCH_SIZE and string.byte(value) == LATCHED then value = sub(value, LATCH_SIZE + 1) end
      values[k], keepUntil[k] = pack(LATCH, LATCHED, token, now + latchFor) .. value, ending
    elseif value ~= ARGV[arg + 2 * i + 1] then
      values[k], keepUntil[k] = ARGV[arg + 2 * i + 1], ending > 0 and ending
    end
  end
  return same
end

local function run(time, values)
  now = time
  local KEYS, ops, p, pcall = KEYS, ARGV[2], 1, pcall
  local keepUntil = {} -- of each changed key; false if its expiry stays
  local index, exceptions, count = 0, '', 0
  local staged, n, failed = nil, 0, false -- a call's changes, until all of its rules have room

  while p < #ops do
    local size, action, flags, k, times, limits, cost, fields = read(OPERATION, ops, p)
    local ok, value, ending, done = true, nil, nil, nil
    local wanted = cost * times
    if action == REWRITE then
      wanted, done = 1, rewrite(values, keepUntil, ops, fields, k, times) and 1
    elseif action ~= READ and not failed then
      ok, value, ending, done = pcall(change, values[k] or '', ops, fields, action, limits, cost, wanted)
      if ok and not value and done and cost > 0 and done >= cost then -- some of several equal calls fit
        value, ending, done = change(values[k] or '', ops, fields, action, limits, cost, done - done % cost)
      end
      if not (ok and value) then value, done = nil, nil end
    end
    if done ~= wanted and not failed then
      exceptions, count = exceptions .. pack(EXCEPTION, index, done and 1 or 0, done or 0), count + 1
      failed = not done and flags < SHADOW
    end

    local last = flags % SHADOW == LAST
    if value and last and n == 0 then
      values[k], keepUntil[k] = value, ending or keepUntil[k] or false
    elseif value then
      staged = staged or {}
      staged[n + 1], staged[n + 2], staged[n + 3], n = k, value, ending, n + 3
    end
    if last then
      for i = 1, failed and 0 or n, 3 do
        k = staged[i]
        values[k], keepUntil[k] = staged[i + 1], staged[i + 2] or keepUntil[k] or false
      end
      n, failed = 0, false
    end
    index, p = index + 1, p + size
  end

  local call = redis.call
  for k = 2, #KEYS do
    local value, ending = values[k] or '', keepUntil[k]
    if ending == nil then
    elseif value == '' then call('DEL', KEYS[k])
    elseif ending then call('SET', KEYS[k], value, 'PX', string.format('%d', math.max(ending - now, 0) / MILLISECOND + 2))
    else call('SET', KEYS[k], value, 'KEEPTTL') end
    -- What change has written says how long it is.
    if ending == nil or #ARGV > 2 or value == '' then values[k] = pack(SIZED, 0, #value) .. value end
  end
  values[1] = pack(REPLY, now, count) .. exceptions
  return table.concat(values)
end
