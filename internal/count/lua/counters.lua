-- What an operation does to one counter, and to the grants. Only what calls do all day is
-- here: wherever a function returns nothing, the value stays as it is and Go decides.
--
-- script.go defines the upper-case names, and format.go the records that they describe.

local pack, read, sub = struct.pack, struct.unpack, string.sub

-- The store's time, and the operation at hand:
--   - a charge made at startAt loses `released` reserved units, and gets `back` of its `taken`;
--   - `added` units are counted now, of which `reserved` may yet come back;
--   - `needs` is the cost for which there must be room, if any;
--   - `leased` says that the operation renews a hold, and `holding` that the key will have one.
local now, startAt, taken, back, released, added, reserved, needs, leased, holding
-- Set by a counter that needs its key for longer than it is known to be kept.
local extends

-- window and series read the counter at value[at], or begin one if at is nil. They return out
-- with the counter appended, where the next one begins, the use before and after, until when
-- the key must be kept, and the most that the use may reach.

-- A fixed window, or a period.
local function window(out, value, at, limit)
  local kind, per, seen, ends, from, to, used, held = limit[KIND], limit[PER], 0, 0, 0, 0, 0, 0
  if at then
    kind, per, seen, ends, from, to, used, held, at = read(WINDOW, value, at)
    if kind ~= limit[KIND] or per ~= limit[PER] then return end
  end
  local ending = from < ends and ends or from + per
  if kind == BILLING_PERIOD then ending = (ends > to and ends or to) + BILLING_LIFE end
  if ending <= now then from, to, used, held = 0, 0, 0, 0 end
  if kind ~= FIXED_WINDOW and (ends <= now or ends ~= limit[ENDS_AT]) and limit[CAPACITY] then
    if kind == BILLING_PERIOD and at then -- it keeps its end until Go changes it
      if ends <= now and (used == 0 or ends == 0 or limit[ENDS_AT] > ends) then return end
      if now < limit[ENDS_AT] and limit[ENDS_AT] < ends then return end
    elseif ends > now or from > 0 or now < limit[OPENS_AT] or now >= limit[ENDS_AT] then
      return
    else
      ends = limit[ENDS_AT]
    end
  end

  local before = used
  if limit[ROLE] ~= EXEMPT then
    if (needs or seen == 0) and limit[CAPACITY] and limit[CAPACITY] < MAX_UNITS then seen = limit[CAPACITY] + 1 end
    if startAt and from > 0 and from <= startAt then
      used, held = back < used and used - back or 0, released < held and held - released or 0
      if held > used then held = used end
      if used == 0 and taken + added > 0 then from, to = 0, 0 end
    end
    if from == 0 and (added > 0 or leased) then
      from = kind == FIXED_WINDOW and now - now % MILLISECOND or now
      to, ending, extends = from, from < ends and ends or from + per, true
    end
    if added > 0 then
      used, held = used + added, held + reserved
      if reserved > 0 or kind ~= FIXED_WINDOW then to = now end
    end
  end
  if kind == BILLING_PERIOD then
    ending = from == 0 and ends or (ends > to and ends or to) + BILLING_LIFE
    if to > ends then extends = true end
  elseif from == 0 then
    ending = 0
  end
  return pack(THEN_WINDOW, out, kind, per, seen, ends, from, to, used, held), at, before, used, ending, limit[CAPACITY], ends
end

-- A sliding window, or a bucket. Its n entries are entries[first .. stop - 1].
local function series(out, value, at, limit, elapsed, hasSpares)
  local kind, per, seen, n, partlyRepaid, used, rate, credit, refundable, kept, first = limit[KIND], limit[PER], 0, 0, 0, 0, limit[RATE], 0, 0, 0, 1
  if at then
    kind, per, seen, n, partlyRepaid, used, rate, credit, refundable, kept, first = read(SERIES, value, at)
    if kind ~= limit[KIND] or per ~= limit[PER] then return end
    at = first + n * ENTRY_SIZE
    if at > #value + 1 then return end
  end
  local entries, stop, bucket, counts, capacity = value, at or 1, kind ~= SLIDING_WINDOW, limit[ROLE] ~= EXEMPT, limit[CAPACITY]

  if not bucket then
    while n > 0 do
      local _, to, units = read(ENTRY, entries, first)
      if to + per > now then break end
      used, n, first = used - units, n - 1, first + ENTRY_SIZE
    end
  elseif used > 0 and elapsed > 0 then
    local earned = elapsed * rate + credit
    if earned < MAX_EXACT then
      credit = earned % per
      used = used - (earned - credit) / per
    elseif earned >= (used + 1) * per then used = 0
    else return end
    if used <= 0 then used, credit, refundable, n, first = 0, 0, 0, 0, stop end
    -- The refill repays the entries last, and the oldest of them first.
    if refundable >= used then partlyRepaid = 1 end
    while refundable > used do
      local from, to, units, held = read(ENTRY, entries, first)
      local left = units - (refundable - used)
      if left > 0 then
        entries = pack(ENTRY_THEN, from, to, left, held < left and held or left, sub(entries, first + ENTRY_SIZE, stop - 1))
        first, stop, refundable = 1, #entries + 1, used
      else
        first, n, refundable = first + ENTRY_SIZE, n - 1, refundable - units
      end
    end
  end
  if n == 0 then partlyRepaid = 0 end
  if needs and counts and capacity and rate ~= limit[RATE] then
    if limit[RATE] < rate or hasSpares then return end -- it may need a counter of its own
    rate = limit[RATE]
  end
  if (needs or seen == 0) and counts and capacity and capacity < MAX_UNITS then seen = capacity + 1 end
  local before = used
  if kind == LEAKY_BUCKET and capacity and needs then -- it has room if it drains within this microsecond
    capacity = capacity > 0 and used * per - credit < rate and used + needs or 0
  end

  if startAt and counts then
    for i = stop - ENTRY_SIZE, first, -ENTRY_SIZE do
      local from, to, units, held = read(ENTRY, entries, i)
      if from <= startAt then
        if startAt > to then break end
        local gone = back < units and back or units
        used = used - gone
        if used == 0 or i == first and partlyRepaid == 1 and gone == units then credit = 0 end
        if bucket then -- what is settled can no longer be refunded
          gone = taken < units and taken or units
          refundable = refundable - gone
        end
        units, held = units - gone, released < held and held - released or 0
        if units == 0 then
          n = n - 1
          if i == first then partlyRepaid = 0 end
        end
        local entry = units > 0 and pack(ENTRY, from, to, units, held < units and held or units) or ''
        entries = sub(entries, first, i - 1) .. entry .. sub(entries, i + ENTRY_SIZE, stop - 1)
        first, stop = 1, #entries + 1
        break
      end
    end
  end

  local life, from, to, units, held = leased and now + HOLD_LEASE + per or 0, now, now, 0, 0
  if added > 0 and counts then
    used = used + added
    local lasts = bucket and used * per / rate + 1 or per
    if lasts > MAX_QUOTIENT then lasts = MAX_QUOTIENT end
    if now + lasts > life then life = now + lasts end
    if not bucket or needs then -- a bucket keeps an entry only for what may be refunded
      if n > 0 then from, to, units, held = read(ENTRY, entries, stop - ENTRY_SIZE) end
      if n > 0 and (bucket and (n >= BUCKET_ENTRIES or to == now) or not bucket and (now - from + 1) * SLICES_PER_WINDOW <= per) then
        stop, units, held = stop - ENTRY_SIZE, units + added, held + reserved
      else
        n, from, units, held = n + 1, now, added, reserved
      end
      if bucket then refundable = refundable + added end
    end
  end
  if life > kept then -- a little longer than it needs, so that the expiry is written less often
    kept, extends = math.ceil(life + per / EXPIRY_SLACK), true
  elseif used == 0 and not holding then
    kept = 0
  elseif kept <= now then
    kept = now + 1
  end
  entries = first < stop and sub(entries, first, stop - 1) or ''
  out = pack(units > 0 and THEN_SERIES_AND_ENTRY or THEN_SERIES, out, kind, per, seen, n, partlyRepaid, used, rate, credit, refundable, kept, entries, from, now, units, held)
  return out, at, before, used, kept, capacity
end

-- Lets the grants at value[at] pay for a window's use beyond count, or gives it back to them.
-- Returns them, the most that the window may reach, and until when the key is kept.
local function grants(value, at, windowEnd, count, before, used, counter)
  local ending, lasting, drawnEnding, drawnLasting, overdrawn, heldDrawn, _, _, periodEnd, undecided, late, lotsDue, kept, former, lots, first =
    read(GRANTS, value, at)
  local paid, left = count + drawnEnding + drawnLasting, ending + lasting
  if periodEnd ~= windowEnd or periodEnd <= now or lotsDue <= now or undecided + late > 0 or count >= MAX_UNITS then return end
  if needs and left == 0 and (needs > count or count == 0) then return end
  -- From the value alone, Go could not tell how much of this call the grants paid for.
  if needs and paid > count and before < paid and paid <= used then return end
  local held, fromEnding, fromLasting = read(HELD, counter, #counter - (HELD_SIZE - 1)), 0, 0
  local drawsFrom = paid > before and paid or before
  if used > drawsFrom then
    local due = used - drawsFrom
    fromEnding = ending < due and ending or due
    fromLasting = lasting < due - fromEnding and lasting or due - fromEnding
    overdrawn, heldDrawn = overdrawn + due - fromEnding - fromLasting, heldDrawn + fromEnding + fromLasting
    if overdrawn > MAX_UNITS then overdrawn = MAX_UNITS end
  elseif used < before then
    local min, units = math.min, before - used
    local forgiven = min(overdrawn, units)
    local most = released > 0 and (before >= paid and heldDrawn or math.max(heldDrawn - held, 0)) or before >= paid and units or 0
    units, overdrawn = min(units - forgiven, most), overdrawn - forgiven
    fromLasting = -min(drawnLasting, units)
    fromEnding = -min(drawnEnding, units + fromLasting)
    if released > 0 then heldDrawn = heldDrawn + fromEnding + fromLasting end
  end
  drawnEnding, drawnLasting = drawnEnding + fromEnding, drawnLasting + fromLasting
  if heldDrawn > held then heldDrawn = held end
  if heldDrawn > drawnEnding + drawnLasting then heldDrawn = drawnEnding + drawnLasting end
  return pack(GRANTS_THEN, ending - fromEnding, lasting - fromLasting, drawnEnding, drawnLasting, overdrawn, heldDrawn,
      used < MAX_UNITS and used or MAX_UNITS, count + 1, periodEnd, 0, 0, lotsDue, kept, former, lots, sub(value, first, first + lots * LOT_SIZE - 1)),
    left > 0 and drawsFrom + left or paid, kept
end
