-- Moves one key to its name under a new number of partitions. The two names lie in
-- different slots, so this takes three steps, and anyone may finish another's move.
--
-- keys[1]  the key
-- args[1]  the operation

-- No store can read a value that begins with MOVED, so it fences off a process
-- that has yet to learn of the move. Until the key is installed, there follows
-- " <expiry in ms, or 0> <type> <content>".
local STRING, SORTED_SET = 's', 'z'
-- How long a slow process is kept from installing the same content again.
local INSTALLED_LIFE = '60000'

local operations = {}

local function fence(key, fenceEnd, now)
  local left = math.ceil((fenceEnd - now) / 1000)
  if left > 0 then redis.call('SET', key, MOVED, 'PX', int(left)) end
  return left > 0
end

-- Replies with the frozen key, if it holds anything.
function operations.freeze(keys, args, now)
  local key, kind = keys[1], STRING
  local content = redis.pcall('GET', key)
  if type(content) == 'table' then -- a lock: all its scores are 0, and no member has a line break
    kind, content = SORTED_SET, table.concat(redis.call('ZRANGEBYLEX', key, '-', '+'), '\n')
  end
  if not content then fence(key, args[2], now) end
  if not content or content == MOVED or not announce(#content) then return {} end
  if string.sub(content, 1, #MOVED) == MOVED then return {content} end

  local ttl = redis.call('PTTL', key)
  local frozen = MOVED .. ' ' .. int(ttl < 0 and 0 or now / 1000 + ttl + 1) .. ' ' .. kind .. ' ' .. content
  redis.call('SET', key, frozen)
  if ttl >= 0 then redis.call('PEXPIRE', key, int(math.max(ttl, (args[2] - now) / 1000) + 1)) end
  return {frozen}
end

-- keys[2] records the install, since the key itself may be deleted right after it.
function operations.install(keys, args, now)
  local key, frozen = keys[1], args[2]
  local _, head, expiry, kind = string.find(frozen, '^(%d+) (%a) ', #MOVED + 2)
  local left = math.ceil(tonumber(expiry) - now / 1000)
  if redis.call('EXISTS', key, keys[2]) == 0 and (left > 0 or expiry == '0') then
    if kind == STRING then
      redis.call('SET', key, string.sub(frozen, head + 1))
    else
      for member in string.gmatch(string.sub(frozen, head + 1), '[^\n]+') do redis.call('ZADD', key, '0', member) end
    end
    if left > 0 then redis.call('PEXPIRE', key, int(left)) end
  end
  redis.call('SET', keys[2], '1', 'PX', INSTALLED_LIFE)
  return {}
end

function operations.drop(keys, args, now)
  if not fence(keys[1], args[2], now) then redis.call('DEL', keys[1]) end
  return {}
end

local function apply(keys, args, now)
  return operations[args[1]](keys, args, now)
end
