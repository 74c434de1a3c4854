-- The record of a namespace's partitions. partitioning.go describes its text.
--
-- keys[1]  the record
-- keys[2]  exists while some server has lately polled this namespace
-- args[1]  the operation
--
-- Every reply is the record, the mark in keys[2] and the time.

-- The mark is FIXED while some server is set to one number of partitions. A move would make
-- that server refuse its calls, so none begins.
local FIXED, FOLLOWING = '1', '2'
local MARK_LIFE = '86400000'

local operations = {}

local function changedAt(record)
  return tonumber(string.match(record, '^%d+') or '0')
end

local function write(key, record, rest, now)
  redis.call('SET', key, int(math.max(now, changedAt(record) + 1)) .. ' ' .. rest)
end

-- args: the record as the caller last read it, and its role: "" for a tool, "follows",
-- or the only number of partitions that it will serve.
function operations.read(keys, record, mark, _, known, role)
  if changedAt(known) > changedAt(record) and (record == '' or changedAt(record) > 0) then -- Redis has lost a write
    record = known
    redis.call('SET', keys[1], record)
  end
  if role == (string.match(record, '^%d+ (%d+)') or '0') then
    redis.call('SET', keys[2], FIXED, 'PX', MARK_LIFE)
  elseif role == 'follows' then
    local mayMove = type(redis.pcall('PTTL', keys[1])) == 'number' -- only a move needs this of an ACL
    redis.call('SET', keys[2], mayMove and mark ~= FIXED and FOLLOWING or FIXED, 'PX', MARK_LIFE)
  end
end

-- Gives a new namespace its partitions. One that a server has used has those of its keys.
function operations.create(keys, record, mark, now, partitions, ofKeys)
  if record == '' then write(keys[1], record, mark == '' and partitions or ofKeys, now) end
end

-- Clears the mark of servers that would not follow. One that still runs sets it again.
function operations.unmark(keys, _, mark)
  if mark ~= '' then redis.call('SET', keys[2], FOLLOWING, 'PX', MARK_LIFE) end
end

function operations.move(keys, record, mark, now, expected, partitions, from)
  if record == expected and mark ~= FIXED then write(keys[1], record, partitions .. ' ' .. from .. ' ' .. int(now), now) end
end

function operations.replace(keys, record, _, now, expected, rest)
  if record == expected then write(keys[1], record, rest, now) end
end

local function apply(keys, args, now)
  local function get(key) return redis.call('GET', key) or '' end
  operations[args[1]](keys, get(keys[1]), get(keys[2]), now, unpack(args, 2))
  return {get(keys[1]), get(keys[2]), int(now)}
end
