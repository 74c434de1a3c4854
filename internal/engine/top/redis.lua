-- keys     a ring, with a key for each minute that is kept
-- args[1]  the operation
--
-- A key holds its minute, a space, and a summary as redis.go encodes it.

local MINUTE = 60000000

local operations = {}

-- Returns the summary of a minute, or nil.
local function summaryOf(keys, minute)
  local value = redis.call('GET', keys[minute % #keys + 1])
  local head = int(minute) .. ' '
  if value and string.sub(value, 1, #head) == head then return string.sub(value, #head + 1) end
end

-- args[2..]: a summary, the most items to keep, and the largest count.
-- It does what Summary's merge and shrink do.
function operations.add(keys, args, minute, now)
  local size, most = tonumber(args[3]), tonumber(args[4])
  local total, slack, items, counts = 0, 0, {}, {}
  for _, summary in ipairs({args[2], summaryOf(keys, minute)}) do
    local t, s, lines = string.match(summary, '^(%d+) (%d+)\n(.*)$')
    if lines then
      total = math.min(total + tonumber(t), most)
      slack = math.min(slack + tonumber(s), most)
      for count, item in string.gmatch(lines, '(%d+) ([^\n]+)') do
        if not counts[item] then items[#items + 1] = item end
        counts[item] = math.min((counts[item] or 0) + tonumber(count), most)
      end
    end
  end

  local cut = 0
  if #items > size then
    local sorted = {}
    for i, item in ipairs(items) do sorted[i] = counts[item] end
    table.sort(sorted)
    cut = sorted[#sorted - size]
  end
  local lines = {int(minute) .. ' ' .. int(total) .. ' ' .. int(slack + cut)}
  for _, item in ipairs(items) do
    if counts[item] > cut then lines[#lines + 1] = int(counts[item] - cut) .. ' ' .. item end
  end
  local readableFor = (minute + #keys) * MINUTE - now
  redis.call('SET', keys[minute % #keys + 1], table.concat(lines, '\n') .. '\n', 'PX', int(math.floor(readableFor / 1000)))
  return {}
end

-- args[2]: how many whole minutes. Replies with the first of them, and the summaries since.
function operations.read(keys, args, minute)
  local first = minute - tonumber(args[2])
  local reply, size = {int(first)}, 0
  for m = first, minute do
    local summary = summaryOf(keys, m)
    if summary then
      reply[#reply + 1] = summary
      size = size + #summary
    end
  end
  if not announce(size) then return {} end
  return reply
end

local function apply(keys, args, now)
  return operations[args[1]](keys, args, math.floor(now / MINUTE), now)
end
