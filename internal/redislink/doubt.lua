-- Finds out whether a batch has run, and if not makes sure that it never will.
-- The reply is the batch's own, or empty.
--
-- KEYS[1]  the receipt, which no later batch uses
-- ARGV[1]  the batch's serial
-- ARGV[2]  how long to keep the receipt, in milliseconds

local receipt = redis.call('GET', KEYS[1])
if receipt and string.sub(receipt, 1, 14) == ARGV[1] .. '=' then return string.sub(receipt, 15) end
redis.call('SET', KEYS[1], '9999999999999', 'PX', ARGV[2])
return ''
