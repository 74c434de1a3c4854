-- Goes before the script under test, and expires keys by the time in ARGV[1], so
-- that a value which expires too early shows as a wrong decision.
local real, readsKeys = redis, nil
local redis = {call = function(command, ...)
  local args = {...}
  if command == 'MGET' then
    for _, key in ipairs(args) do
      if key ~= KEYS[1] and tonumber(real.call('HGET', KEYS[1], key) or 0) <= tonumber(ARGV[1]) then real.call('DEL', key) end
    end
  elseif command == 'SET' and args[3] ~= 'KEEPTTL' then
    assert(args[3] == 'PX' and string.find(args[4], '^[1-9]%d*$'), 'a key without expiry')
    real.call('HSET', KEYS[1], args[1], string.format('%d', tonumber(ARGV[1]) + tonumber(args[4]) * 1000))
    return real.call('SET', args[1], args[2])
  end
  return real.call(command, ...)
end}
