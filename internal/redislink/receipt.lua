-- Ends every script, and makes it take effect once however often it is sent.
-- The text above defines run(now), which returns the reply, and may return another
-- for any second copy of the command. If that text sets readsKeys, run also gets
-- the values of all KEYS, which saves it a command.
--
-- KEYS[1]  the sender's receipt: its latest serial, then that batch's reply
-- ARGV[1]  this batch's serial, 13 digits; empty if the batch was withdrawn

local serial = ARGV[1]
if serial == '' then return 'withdrawn' end
local values, receipt
if readsKeys then
  values = redis.call('MGET', unpack(KEYS))
  receipt = values[1]
else
  receipt = redis.call('GET', KEYS[1])
end
if receipt and receipt >= serial then
  if string.sub(receipt, 1, 13) ~= serial then return redis.error_reply('STALE a later batch has run') end
  if string.sub(receipt, 14, 14) == '=' then
    -- A WAIT behind this script covers only writes of this connection.
    redis.call('PEXPIRE', KEYS[1], RECEIPT_LIFE)
    return string.sub(receipt, 15)
  end
end

local time = redis.call('TIME')
local reply, kept = run(time[1] * 1000000 + time[2], values)
redis.call('SET', KEYS[1], serial .. '=' .. (kept or reply), 'PX', RECEIPT_LIFE)
return reply
