-- keys  the ledger's mark, the hook's mark, and the note of a clash between two ledgers
-- args  a server's ledger and its hook, each '' for none
--
-- The reply has each key's value, or ''.

-- A mark outlasts servers that are stopped for a while: 30 days.
local LIFE = '2592000000'
-- Servers that go on clashing renew the note each second.
local CLASH_LIFE = '10000'
-- The mark of a server that has yet to reach its ledger.
local UNKNOWN = '?'

local function apply(keys, args)
  local ledger, marked = args[1], redis.call('GET', keys[1]) or UNKNOWN
  if ledger == UNKNOWN then
    ledger = marked
  elseif ledger ~= '' and marked ~= UNKNOWN and marked ~= ledger then
    redis.call('SET', keys[3], marked .. ' and ' .. ledger, 'PX', CLASH_LIFE)
  end
  if ledger ~= '' then redis.call('SET', keys[1], ledger, 'PX', LIFE) end
  if args[2] ~= '' then redis.call('SET', keys[2], args[2], 'PX', LIFE) end

  local values = {}
  for i = 1, #keys do
    values[i] = redis.call('GET', keys[i]) or ''
  end
  return values
end
