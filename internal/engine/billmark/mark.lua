-- keys  the marks
-- args  for each, '1' to set it, or ''
--
-- The reply has each mark's value, or ''.

-- A mark outlasts servers that are stopped for a while: 30 days.
local LIFE = '2592000000'

local function apply(keys, args)
  local values = {}
  for i = 1, #keys do
    if args[i] ~= '' then redis.call('SET', keys[i], args[i], 'PX', LIFE) end
    values[i] = redis.call('GET', keys[i]) or ''
  end
  return values
end
