-- How the namespace's rules make their keys. docs/formats.md describes the hash.
--
-- keys[1]  the hash
-- args     for each rule, its field, and the value to give it if it has none, or ''
--
-- The reply has each field's value, or ''.

-- Longer than a record or a grant can last after the last server has gone: 4,100 days.
local LIFE = '354240000000'

local function apply(keys, args)
  local values, offers = {}, false
  for i = 1, #args, 2 do
    local field, offered = args[i], args[i + 1]
    local value = redis.call('HGET', keys[1], field)
    if not value and offered ~= '' then redis.call('HSET', keys[1], field, offered) end
    values[#values + 1] = value or offered
    offers = offers or offered ~= ''
  end
  if offers then redis.call('PEXPIRE', keys[1], LIFE) end
  return values
end
