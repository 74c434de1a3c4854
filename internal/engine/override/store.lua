-- keys[1]  the hash of overrides: "version", and "<set> <ends> <JSON>" for each ID
-- keys[2]  the hash of trials, whose values may go on with "\n<allowed> <refused> <skipped>"
-- args[1]  the operation, and args[2] a version
--
-- Every reply begins with the time and a status, and goes on with pairs of an ID
-- and its value.

local operations = {}

local function ended(value, now)
  local ends = tonumber(string.match(value, '^%d+ (%d+) '))
  return ends and ends > 0 and ends <= now
end

-- Calls visit for each override in the hash, ended or not.
local function each(key, visit)
  local fields = redis.call('HGETALL', key)
  for i = 1, #fields, 2 do
    if fields[i] ~= 'version' then visit(fields[i], fields[i + 1]) end
  end
end

local function add(reply, id, value)
  reply[#reply + 1] = id
  reply[#reply + 1] = value
end

-- Removes the overrides that have ended, and returns the rest and their number.
local function prune(key, now)
  local live, count = {}, 0
  each(key, function(id, value)
    if ended(value, now) then
      redis.call('HDEL', key, id)
    else
      live[id], count = value, count + 1
    end
  end)
  return live, count
end

-- The status is the two versions. The overrides follow unless it is the one given.
function operations.read(keys, args, now)
  local function version(key) return redis.call('HGET', key, 'version') or 'none' end
  local reply = {int(now), version(keys[1]) .. ' ' .. version(keys[2])}
  if reply[2] == args[2] then return reply end
  for _, key in ipairs(keys) do
    each(key, function(id, value)
      if not ended(value, now) then add(reply, id, value) end
    end)
  end
  return reply
end

-- args[3..6]: the ID, the JSON, how long it lasts or 0, and the most overrides.
-- Replies with the new override, and then the one that it replaces.
local function set(key, args, now)
  local id, lasts = args[3], tonumber(args[5])
  local live, count = prune(key, now)
  if not live[id] and count >= tonumber(args[6]) then return {int(now), 'full'} end
  local value = int(now) .. ' ' .. int(lasts > 0 and now + lasts or 0) .. ' ' .. args[4]
  redis.call('HSET', key, id, value, 'version', args[2])
  local reply = {int(now), 'ok', id, value}
  if live[id] then add(reply, id, live[id]) end
  return reply
end

function operations.set(keys, args, now) return set(keys[1], args, now) end

function operations.try(keys, args, now) return set(keys[2], args, now) end

-- Removes the override with the ID, or with "*" all, and adds them to the reply.
local function clear(key, wanted, version, now, reply)
  local live, count = prune(key, now)
  local before = count
  for id, value in pairs(live) do
    if id == wanted or wanted == '*' then
      redis.call('HDEL', key, id)
      add(reply, id, value)
      count = count - 1
    end
  end
  if count == 0 then
    redis.call('DEL', key)
  elseif count < before then
    redis.call('HSET', key, 'version', version)
  end
end

-- args[3]: the ID, or "*" for all. Replies with what was removed.
function operations.clear(keys, args, now)
  local reply = {int(now), 'ok'}
  for _, key in ipairs(keys) do clear(key, args[3], args[2], now, reply) end
  return reply
end

-- Returns the value of a trial, unless it has ended or was set at another time.
local function running(key, id, setAt, now)
  local value = redis.call('HGET', key, id)
  if value and string.match(value, '^%d+') == setAt and not ended(value, now) then return value end
end

-- As set, but in place of a trial. args[7..8]: its ID, and when it was set.
function operations.promote(keys, args, now)
  if not running(keys[2], args[7], args[8], now) then return {int(now), 'gone'} end
  local reply = set(keys[1], args, now)
  if reply[2] == 'ok' then clear(keys[2], args[7], args[2], now, {}) end
  return reply
end

-- args[2]: lines of "<ID> <set> <allowed> <refused> <skipped>" to add. The version
-- stays, since no server needs the tallies.
function operations.tally(keys, args, now)
  for id, setAt, allowed, refused, skipped in string.gmatch(args[2], '(%x+) (%d+) (%d+) (%d+) (%d+)') do
    local value = running(keys[2], id, setAt, now)
    if value then
      local a, r, s = string.match(value, '\n(%d+) (%d+) (%d+)$')
      local function sum(old, new) return int(tonumber(old or '0') + tonumber(new)) end
      local tally = sum(a, allowed) .. ' ' .. sum(r, refused) .. ' ' .. sum(s, skipped)
      redis.call('HSET', keys[2], id, string.match(value, '^[^\n]*') .. '\n' .. tally)
    end
  end
  return {int(now), 'ok'}
end

local function apply(keys, args, now)
  return operations[args[1]](keys, args, now)
end
