-- One operation on one record. record.go describes its layout:
--
--   1 version | 2 state | 3 watched | 4-19 token | 20-35 fingerprint | 36-41 attempt |
--   42-45 the fingerprint's version | 46- tail
--
-- args[1] names the operation. args[2], where there is one, is the caller's own record
-- up to its tail, so that the usual paths only compare and concatenate.

local sub, find, call, pcall_redis = string.sub, string.find, redis.call, redis.pcall
local YES, NO = {'1'}, {'0'}
local RUNNING, ABANDONED, VOID = '2r', '2a', '1v!'
local HEAD = 45

-- Version 1 had no field for the fingerprint's version. If it had one at all, that
-- was the end of the token, behind three bytes that marked it.
local function converted(record)
  if not record or #record < 41 or not find(record, '^1[racd]') then
    return record
  end
  local version = sub(record, 13, 15) == string.char(241, 158, 1) and sub(record, 16, 19) or string.char(0, 0, 0, 0)
  return '2' .. sub(record, 2, 41) .. version .. sub(record, 42)
end

-- Returns false for no record. A value of another type reads as unreadable.
local function read(key)
  local record = pcall_redis('GET', key)
  if type(record) ~= 'table' then
    assert(not record or sub(record, 1, #MOVED) ~= MOVED, 'the record has moved to another partition')
    return converted(record)
  end
  if not find(record.err, 'WRONGTYPE', 1, true) then
    error(record)
  end
  return '?'
end

-- A void record is a list of withdrawn tokens: see operations.release.
local function vacant(record)
  return not record or sub(record, 1, 3) == VOID and #record % 16 == 3
end

local function held(record, mine)
  return record and sub(record, 1, 2) == RUNNING and find(record, sub(mine, 4, 19), 4, true) == 4
end

-- Microseconds of lease left: 0 if abandoned, nil for any other kind of record.
local function lease_left(record, now)
  local kind = sub(record, 1, 2)
  if kind == RUNNING or kind == ABANDONED then
    local lease_end = find(sub(record, 36, 41), '^%d+$') and string.match(sub(record, HEAD + 1), '^%d+$')
    return lease_end and (kind == RUNNING and math.max(lease_end - now, 0) or 0)
  end
end

local function fillable(record, mine, now)
  return lease_left(record, now) == 0 and sub(record, 20, 35) == sub(mine, 20, 35)
end

local function wake(record, key)
  if sub(record, 3, 3) == 'w' then
    notify(string.match(key, '^[^{]*')) -- without its partition's tag
  end
end

-- The calls of a batch mostly share one lease, so format its end once.
local lease_ends = {}
local function lease_end(now, lease)
  local text = lease_ends[lease]
  if not text then
    text = int(now + lease * 1000)
    lease_ends[lease] = text
  end
  return text
end

local operations = {}

-- args: mine, lease in ms, expiry in ms, and flags if any (r: rerun, w: watching).
-- Replies with the attempt if granted, which lets a sequel run, else with the record and the time.
function operations.claim(key, args, now)
  local mine, ends = args[2], lease_end(now, args[3])
  if call('SET', key, mine .. ends, 'NX', 'PX', args[4]) then
    return YES, true
  end

  -- With nothing to write, SETRANGE only gives the length, and needs no more of an ACL.
  local size = pcall_redis('SETRANGE', key, 0, '')
  if type(size) == 'number' and size > HEAD and not announce(size) then
    return NO
  end
  local record = read(key)
  if vacant(record) then
    if record and find(record, sub(mine, 4, 19), 3, true) then
      error('the claim was withdrawn before it arrived')
    end
    call('SET', key, mine .. ends, 'PX', args[4])
    return YES, true
  end

  local left = lease_left(record, now)
  if not left then
    return {record, '0'}
  end
  local attempt, flags = tonumber(sub(record, 36, 41)), args[5] or ''
  if not held(record, mine) then
    if not (find(flags, 'r') and attempt < 999999 and fillable(record, mine, now)) then
      if left > 0 and find(flags, 'w') and sub(record, 3, 3) ~= 'w' then
        call('SETRANGE', key, 2, 'w')
      end
      return {record, int(now)}
    end
    attempt = attempt + 1
  end
  call('SET', key, sub(mine, 1, 2) .. sub(record, 3, 3) .. sub(mine, 4, 35) .. string.format('%06d', attempt) ..
    sub(mine, 42) .. ends, 'PX', args[4])
  return {int(attempt)}, true
end

-- args: mine, lease in ms, expiry in ms.
function operations.renew(key, args, now)
  local record = read(key)
  if not held(record, args[2]) then
    return NO
  end
  call('SET', key, sub(record, 1, HEAD) .. lease_end(now, args[3]), 'PX', args[4])
  return YES
end

-- args: the whole finished record, expiry in ms.
function operations.complete(key, args, now)
  local record, mine = read(key), args[2]
  if not (held(record, mine) or vacant(record) or fillable(record, mine, now)) then
    return sub(record, 4, 19) == sub(mine, 4, 19) and YES or NO
  end
  call('SET', key, mine, 'PX', args[3])
  if record then
    wake(record, key)
  end
  return YES
end

-- args: mine, expiry in ms.
function operations.abandon(key, args, _, record)
  record = record or read(key)
  if not held(record, args[2]) then
    return NO
  end
  call('SET', key, ABANDONED .. '-' .. sub(record, 4, HEAD) .. '0', 'PX', args[3])
  wake(record, key)
  return YES
end

-- args: mine, expiry in ms.
function operations.release(key, args, now)
  local record = read(key)
  if vacant(record) then
    -- This may have overtaken its own claim on another connection. Leave the
    -- token, beside up to 15 others, so that the claim is refused if it comes.
    call('SET', key, VOID .. sub(args[2], 4, 19) .. sub(record or '', 4, 243), 'PX', '60000')
    return NO
  end
  if not held(record, args[2]) or sub(record, 36, 41) ~= '000001' then
    return operations.abandon(key, args, now, record)
  end
  call('DEL', key)
  wake(record, key)
  return YES
end

function operations.get(key, _, now)
  local record = read(key)
  return (vacant(record) or not announce(#record)) and {} or {record, int(now)}
end

function operations.delete(key, _, now)
  local record = read(key)
  if vacant(record) then
    return YES
  end
  if (lease_left(record, now) or 0) > 0 then
    return NO
  end
  call('DEL', key)
  return YES
end

local function apply(keys, args, now)
  return operations[args[1]](keys[1], args, now)
end
