-- One lock is one sorted set, so it expires, migrates or is evicted whole. All
-- scores are 0, which orders the members as text. Times are in microseconds.
--
--   c <owner> <state> <token> <expiry> <since> <permits> <confirm>   a claim
--   e <expiry> <owner>    every claim, the first to lapse first
--   h <permits> <owner>   the holders
--   o <token>             the latest token that was granted ahead of a waiter
--   q <token> <owner>     the waiters, in order of arrival
--   t <token> <granted>   the latest token, and the time of the latest grant
--   w <permits> <token> <owner>   the waiters with several permits, by their number
--
-- In e, h, o, q and w the numbers have 16 digits.

local HELD, QUEUED, REVOKED = 'h', 'q', 'x'

-- How long the set outlasts its latest token. By then Redis's time, from which
-- the next token comes, is safely past it.
local LINGER = 2000000

local function padded(n)
  return string.format('%016d', n)
end

-- The members that begin with prefix and a space ('!' is the next character).
local function section(lock, prefix, ...)
  return redis.call('ZRANGEBYLEX', lock.key, '[' .. prefix .. ' ', '(' .. prefix .. '!', ...)
end

local function first(lock, prefix)
  return section(lock, prefix, 'LIMIT', '0', '1')[1]
end

local function count(lock, prefix)
  return redis.call('ZLEXCOUNT', lock.key, '[' .. prefix .. ' ', '(' .. prefix .. '!')
end

-- The two parts of a member of e, h or q. The first is also in o and w.
local function numberOf(member)
  return tonumber(string.sub(member, 3, 18))
end

local function ownerOf(member)
  return string.sub(member, 20)
end

local function parse(member)
  local owner, state, token, expiry, since, permits, confirm =
    string.match(member, '^c (%S+) (%a) (%d+) (%d+) (%d+) (%d+) ([01])$')
  if not owner then
    error('a stored claim cannot be read')
  end
  return {
    owner = owner, state = state, token = tonumber(token), expiry = tonumber(expiry),
    since = tonumber(since), permits = tonumber(permits), confirm = confirm,
  }
end

local function find(lock, owner)
  local member = first(lock, 'c ' .. owner)
  return member and parse(member)
end

local function queueMember(c)
  return 'q ' .. padded(c.token) .. ' ' .. c.owner
end

-- The members that stand for a claim.
local function members(c)
  local all = {
    string.format('c %s %s %d %d %d %d %s', c.owner, c.state, c.token, c.expiry, c.since, c.permits, c.confirm),
    'e ' .. padded(c.expiry) .. ' ' .. c.owner,
  }
  if c.state == HELD then
    all[3] = 'h ' .. padded(c.permits) .. ' ' .. c.owner
  elseif c.state == QUEUED then
    all[3] = queueMember(c)
    if c.permits > 1 then
      all[4] = 'w ' .. padded(c.permits) .. string.sub(all[3], 2)
    end
  end
  return all
end

local function add(lock, c)
  local scored = {}
  for i, member in ipairs(members(c)) do
    scored[2 * i - 1], scored[2 * i] = '0', member
  end
  redis.call('ZADD', lock.key, unpack(scored))
  lock.changed = true
end

local function remove(lock, c)
  redis.call('ZREM', lock.key, unpack(members(c)))
  lock.changed = true
end

-- Returns the earliest waiter that asks for more permits than so many, which is at
-- least 1. It reads one member for each different number, however long the queue is.
local function earliestAbove(lock, permits)
  local earliest
  while true do
    local member = redis.call('ZRANGEBYLEX', lock.key, '[w ' .. padded(permits + 1), '(w!', 'LIMIT', '0', '1')[1]
    if not member then
      return earliest
    end
    local c = find(lock, string.sub(member, 37))
    if not c or c.state ~= QUEUED then -- a script that knows no w has removed the waiter
      redis.call('ZREM', lock.key, member)
    else
      permits = numberOf(member)
      if not earliest or c.token < earliest.token then
        earliest = c
      end
    end
  end
end

local function open(key, now)
  local lock = {key = key, now = now, token = 0, granted = now}
  lock.stored = first(lock, 't')
  if lock.stored then
    local token, granted = string.match(lock.stored, '^t (%d+) (%d+)$')
    if not token then
      error('a stored token cannot be read')
    end
    lock.token, lock.granted = tonumber(token), tonumber(granted)
  end
  return lock
end

-- Stores the latest token, and has the set expire with its last claim.
local function save(lock)
  if not lock.changed then
    return
  end
  local latest = string.format('t %d %d', lock.token, lock.granted)
  if latest ~= lock.stored then
    redis.call('ZADD', lock.key, '0', latest)
    if lock.stored then
      redis.call('ZREM', lock.key, lock.stored)
    end
  end
  local last = redis.call('ZREVRANGEBYLEX', lock.key, '(e!', '[e ', 'LIMIT', '0', '1')[1]
  local expiry = math.max(last and numberOf(last) or 0, lock.token + LINGER)
  if expiry > lock.now then
    redis.call('PEXPIRE', lock.key, int(math.ceil((expiry - lock.now) / 1000) + 1))
  else -- miniredis would let an expiry of 1 ms strike in the middle of the next script
    redis.call('DEL', lock.key)
  end
end
