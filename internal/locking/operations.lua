-- The methods of Store, on the layout of layout.lua.
--
-- keys  the lock; for take and release, several
-- args  the operation's name, then its parameters, for each key in turn

-- How long a release that found nothing bars its owner. It may have overtaken the
-- acquire that it undoes, which travelled on another connection.
local REVOCATION = 10000000

-- line.go explains parked claims. This is maxQueueLease, and the start of an owner
-- that names its process.
local QUEUE_LEASE, PARKED, PROCESS = 2000000, '~', '^[^/]*/%d+/................'

local function isParkable(c)
  return string.find(c.owner, PROCESS .. PARKED)
end

local function newToken(lock)
  lock.token = math.max(lock.token + 1, lock.now)
  return lock.token
end

-- A claim's token is its place in the order of arrival. Tokens must rise from grant to
-- grant, so a waiter that has been overtaken gets a new one.
local function keepTokensRising(lock, c, overtakes)
  local latest = first(lock, 'o')
  if latest and c.token < numberOf(latest) then
    c.token, overtakes = newToken(lock), true
  end
  if overtakes then
    redis.call('ZADD', lock.key, '0', 'o ' .. padded(c.token))
    if latest then
      redis.call('ZREM', lock.key, latest)
    end
  end
end

-- Returns the earliest waiter whose own number of permits is above the holders, and
-- whether it overtakes another.
local function nextWaiter(lock)
  local front = first(lock, 'q')
  local c = front and find(lock, ownerOf(front))
  if not c then
    return nil
  end
  local holders = count(lock, 'h')
  if holders < c.permits then
    return c, false
  end
  return earliestAbove(lock, holders), true
end

-- Gives free permits to the waiters; it follows every removal. The claim keeps as
-- much of its expiry as its owner counts on.
local function handOver(lock)
  for c, overtakes in nextWaiter, lock do
    remove(lock, c)
    keepTokensRising(lock, c, overtakes)
    c.state, c.since, lock.granted = HELD, lock.now, lock.now
    if isParkable(c) then
      c.expiry = math.min(c.expiry, lock.now + QUEUE_LEASE)
    end
    add(lock, c)
    notify(c.owner, c.confirm == '0' and int(c.token) or '')
  end
end

local function dropLapsed(lock)
  local lapsed = redis.call('ZRANGEBYLEX', lock.key, '[e ', '(e ' .. padded(lock.now + 1))
  if #lapsed == 0 then
    return
  end
  local dead = {}
  for _, member in ipairs(lapsed) do
    local c = find(lock, ownerOf(member))
    remove(lock, c)
    local process = c.state ~= REVOKED and string.match(c.owner, PROCESS)
    if process then
      dead[process] = true
    end
  end
  for process in pairs(dead) do
    local from = 'c ' .. process .. PARKED
    for _, member in ipairs(redis.call('ZRANGEBYLEX', lock.key, '[' .. from, '(' .. from .. PARKED)) do
      local c = parse(member)
      if c.state == QUEUED and c.expiry > lock.now + QUEUE_LEASE then
        remove(lock, c)
      end
    end
  end
  handOver(lock)
end

local GRANTED = '2' -- the Status Held

-- The fields of a Place: status, token, waiters ahead, age. Only acquire passes ahead.
local function place(lock, c, ahead)
  if c and c.state == HELD then
    return {GRANTED, int(c.token), '0', '0'}
  end
  local age = int(math.max(lock.now - lock.granted, 0))
  if c and c.state == QUEUED then
    ahead = ahead or redis.call('ZLEXCOUNT', lock.key, '[q ', '(' .. queueMember(c))
    return {'1', '0', int(ahead), age}
  end
  return {'0', '0', int(ahead or 0), ahead and age or '0'}
end

local function extend(lock, c, lease, queueLease)
  if c and c.state ~= REVOKED then
    remove(lock, c)
    local expiry = lock.now + tonumber(c.state == HELD and lease or queueLease)
    c.expiry = isParkable(c) and expiry or math.max(c.expiry, expiry)
    add(lock, c)
  end
  return place(lock, c)
end

local function acquire(lock, owner, lease, queueLease, permits, maxQueue, confirm)
  local c = find(lock, owner)
  if c then
    return extend(lock, c, lease, queueLease)
  end
  c = {owner = owner, since = lock.now, permits = tonumber(permits), confirm = confirm}
  local ahead = count(lock, 'q')
  if count(lock, 'h') < c.permits then -- whoever waits has a smaller number
    c.state, c.expiry, lock.granted = HELD, lock.now + tonumber(lease), lock.now
  elseif ahead < tonumber(maxQueue) then
    c.state, c.expiry = QUEUED, lock.now + tonumber(queueLease)
  else
    return place(lock, nil, ahead)
  end
  c.token = newToken(lock)
  if c.state == HELD and ahead > 0 then
    keepTokensRising(lock, c, true)
  end
  add(lock, c)
  return place(lock, c, ahead)
end

local function release(lock, owner)
  local c = find(lock, owner)
  local found = c and c.state ~= REVOKED
  if found then
    remove(lock, c)
    handOver(lock)
  elseif not c then
    add(lock, {
      owner = owner, state = REVOKED, token = 0, expiry = lock.now + REVOCATION,
      since = lock.now, permits = 0, confirm = '0',
    })
  end
  return found
end

local operations = {}

function operations.acquire(locks, args)
  dropLapsed(locks[1])
  local reply = acquire(locks[1], unpack(args, 2))
  return reply, reply[1] == GRANTED
end

-- Takes the keys in order, up to the first that is not free, and returns their tokens.
-- args: confirm, then an owner, a lease and the permits for each key.
function operations.take(locks, args)
  local tokens = {}
  for i, lock in ipairs(locks) do
    local owner, lease, permits = unpack(args, 3 * i, 3 * i + 2)
    dropLapsed(lock)
    local reply = acquire(lock, owner, lease, lease, permits, '0', args[2])
    if reply[1] ~= GRANTED then
      break
    end
    tokens[i] = reply[2]
  end
  return tokens
end

-- args: owner, lease, queue lease.
function operations.renew(locks, args)
  dropLapsed(locks[1])
  return extend(locks[1], find(locks[1], args[2]), args[3], args[4])
end

-- Returns for each key whether its owner's claim was there.
function operations.release(locks, args)
  local found = {}
  for i, lock in ipairs(locks) do
    dropLapsed(lock)
    found[i] = release(lock, args[1 + i]) and '1' or '0'
  end
  return found
end

-- A line for each live claim: owner, held, token, permits, age, time left.
function operations.inspect(locks)
  local lock, lines = locks[1], {}
  for _, member in ipairs(section(lock, 'c')) do
    local c = parse(member)
    if c.state ~= REVOKED and c.expiry > lock.now then
      lines[#lines + 1] = string.format('%s %d %d %d %d %d', c.owner, c.state == HELD and 1 or 0,
        c.token, c.permits, math.max(lock.now - c.since, 0), c.expiry - lock.now)
    end
  end
  return lines
end

local function apply(keys, args, now)
  -- Every key is read before any is written, so one of another type changes nothing.
  local locks = {}
  for i, key in ipairs(keys) do
    locks[i] = open(key, now)
  end
  local ok, reply, granted = pcall(operations[args[1]], locks, args)
  for _, lock in ipairs(locks) do
    save(lock) -- also after an error, so that what was written expires
  end
  if not ok then
    error(reply, 0)
  end
  return reply, granted
end
