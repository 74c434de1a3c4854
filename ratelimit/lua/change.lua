-- One operation on one stored value. Only what calls do all day is here: wherever a
-- function returns nothing, the value stays as it is and Go decides.
--
-- script.go defines the upper-case names, and format.go the records that they describe.

local pack, read, sub = struct.pack, struct.unpack, string.sub

-- The store's time, and the operation at hand. A charge at startAt loses `released`
-- reserved units and is refunded `back` of its `taken`. Then `added` units are counted
-- now, of which `reserved` may yet come back. With `asks`, they must fit.
local now, startAt, taken, back, released, added, reserved, asks

-- A sliding window or a bucket. Returns the counter, its end in value, its use, and
-- until when it needs the key.
local function series(value, at, elapsed, counts, newRate)
  local kind, n, partlyRepaid, per, used, rate, credit, refundable, first = read(SERIES, value, at)
  local stop, bucket, oldest = first + n * ENTRY_SIZE, kind ~= SLIDING_WINDOW, ''
  if not bucket then
    while n > 0 do
      local _, to, units = read(ENTRY, value, first)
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
    if used <= 0 then used, credit = 0, 0 end
    -- The refill repays the entries last, and the oldest of them first.
    if refundable >= used then partlyRepaid = 1 end
    while refundable > used do
      local from, to, units, held = read(ENTRY, value, first)
      local left = units - (refundable - used)
      first = first + ENTRY_SIZE
      if left > 0 then
        oldest, refundable = pack(ENTRY, from, to, left, held < left and held or left), used
      else
        n, refundable = n - 1, refundable - units
      end
    end
  end
  local entries = oldest .. sub(value, first, stop - 1)
  if n == 0 then partlyRepaid = 0 end
  if newRate and newRate ~= rate then
    if newRate < rate then return end -- a slower bucket is a counter of its own
    rate = newRate
  end
  local before = used

  for i = counts and startAt and (n - 1) * ENTRY_SIZE + 1 or 0, 1, -ENTRY_SIZE do
    local from, to, units, held = read(ENTRY, entries, i)
    if from <= startAt then
      if startAt > to then break end
      local gone = back < units and back or units
      used = used - gone
      if used == 0 or i == 1 and partlyRepaid == 1 and gone == units then credit = 0 end
      if bucket then -- what is settled can no longer be refunded
        gone = taken < units and taken or units
        refundable = refundable - gone
      end
      units = units - gone
      if units == 0 then
        n = n - 1
        if i == 1 then partlyRepaid = 0 end
      end
      local entry = units > 0 and pack(ENTRY, from, to, units, math.min(math.max(held - released, 0), units)) or ''
      entries = sub(entries, 1, i - 1) .. entry .. sub(entries, i + ENTRY_SIZE)
      break
    end
  end

  local life = used > 0 and now + 1 or 0
  if counts and added > 0 then
    used = used + added
    life = now + (bucket and math.min(used * per / rate + 1, MAX_QUOTIENT) or per)
    if asks or not bucket then
      local from, to, units, held, joins
      if n > 0 then
        from, to, units, held = read(ENTRY, entries, #entries - (ENTRY_SIZE - 1))
        joins = bucket and (n >= BUCKET_ENTRIES or to == now) or not bucket and (now - from + 1) * SLICES_PER_WINDOW <= per
      end
      if joins then
        entries = (n > 1 and sub(entries, 1, -1 - ENTRY_SIZE) or '') .. pack(ENTRY, from, now, units + added, held + reserved)
      else
        entries, n = entries .. pack(ENTRY, now, now, added, reserved), n + 1
      end
      if bucket then refundable = refundable + added end
    end
  end
  -- A leaky bucket has room if it drains within this microsecond.
  local drained = kind == LEAKY_BUCKET and before * per - credit < rate
  return pack(SERIES, kind, n, partlyRepaid, per, used, rate, credit, refundable) .. entries, stop, before, used, life, drained
end

-- Lets the grants at value[at] pay for a window's use beyond count, or gives it back to
-- them. Returns them, and the most that the window may reach.
local function grants(value, at, windowEnd, count, cost, before, used, held)
  local ending, lasting, drawnEnding, drawnLasting, overdrawn, heldDrawn, _, _, periodEnd, undecided, late = read(GRANTS, value, at)
  local min, max, paid, left = math.min, math.max, count + drawnEnding + drawnLasting, ending + lasting
  if periodEnd ~= windowEnd or periodEnd <= now or undecided + late > 0 or count >= MAX_UNITS then return end
  if cost and left == 0 and (cost > count or count == 0) then return end
  local fromEnding, fromLasting
  if used > before then
    local due = max(min(used - before, used - paid), 0)
    fromEnding = min(ending, due)
    fromLasting = min(lasting, due - fromEnding)
    overdrawn = min(overdrawn + due - fromEnding - fromLasting, MAX_UNITS)
  else
    local units, forgiven = before - used, min(overdrawn, before - used)
    local most = released > 0 and (before >= paid and heldDrawn or max(heldDrawn - held, 0)) or before >= paid and units or 0
    units, overdrawn = min(units - forgiven, most), overdrawn - forgiven
    fromLasting = -min(drawnLasting, units)
    fromEnding = -min(drawnEnding, units + fromLasting)
  end
  if used > before or released > 0 then heldDrawn = heldDrawn + fromEnding + fromLasting end
  drawnEnding, drawnLasting = drawnEnding + fromEnding, drawnLasting + fromLasting
  return pack(GRANTS, ending - fromEnding, lasting - fromLasting, drawnEnding, drawnLasting, overdrawn,
      min(heldDrawn, drawnEnding + drawnLasting, held), min(used, MAX_UNITS), count + 1, periodEnd, 0, 0)
    .. sub(value, at + GRANTS_SIZE, at + (GRANTS_SIZE + FORMER_GRANTS_SIZE - 1)),
    left > 0 and max(paid, before) + left or paid
end

-- Applies the operation whose fields begin at ops[p], to units. Returns the value, the time
-- until which to keep it if that has to change, and how many units would have fitted.
local function change(value, ops, p, action, limits, cost, units)
  local version, counters, sections, was, expires, at = VERSION, limits, 0, now, 0, nil
  if value ~= '' then
    version, counters, sections, was, expires, at = read(HEAD, value)
    if version ~= VERSION or sections >= HAS_QUEUE or was > now or counters < limits then return end
  end
  local owner, mine, mineTaken, mineReleased, mineSpent, most, settles, validUntil
  asks, added, reserved, startAt, released = action <= RESERVE, units, action == RESERVE and units or 0, nil, 0
  if action == SETTLE then
    startAt, taken, back, released, added, validUntil, p = read(SETTLEMENT, ops, p)
    settles = taken > 0 or added > 0
    if now >= validUntil then return end
  elseif not asks then
    owner, mineTaken, mineReleased, mineSpent, most, validUntil, p = read(REPORT, ops, p)
    added = 0
  end

  -- Meters' holds are in no window. They count against every limit until they are reported.
  local onHold, wantedAt, holds, others = 0, 0, 0, ''
  if sections % (2 * HAS_HOLDS) == HAS_HOLDS then
    wantedAt, holds, at = read(HOLDS, value, at)
    for _ = 1, holds do
      local whose, leaseEnd, holdTaken, holdReleased, holdSpent, stop = read(HOLD, value, at)
      if whose == owner then
        added = math.max(mineSpent - holdSpent, 0)
        mine, mineTaken, mineReleased, mineSpent = true, holdTaken, math.max(mineReleased, holdReleased), holdSpent + added
        if added > 0 and now >= validUntil then return end
      else
        if leaseEnd > now and holdTaken > holdReleased then onHold = onHold + holdTaken - holdReleased end
        if leaseEnd + LAPSED_HOLD_LIFE <= now then return end
        others = others .. sub(value, at, stop - 1)
      end
      at = stop
    end
  end
  if owner then
    if not mine and action ~= TOP_UP then return end
    onHold = onHold + math.max(mineTaken - mineReleased, 0)
  end
  local opens, needs = owner and action ~= CLOSE, (asks or action == TOP_UP) and cost
  local grantsAt, granted = sections >= HAS_GRANTS and at, nil
  if grantsAt then at = at + (GRANTS_SIZE + FORMER_GRANTS_SIZE) end

  local out, room, life, slack, exempt, alive = '', MAX_EXACT, 0, 0, false, holds > 0 or grantsAt
  for i = 1, counters do
    local kind, role, per, capacity, opensAt, endsAt, counts, followsUntil
    if i <= limits then
      kind, role, per, capacity, opensAt, endsAt, p = read(LIMIT, ops, p)
      counts, exempt = role ~= EXEMPT, exempt or role == EXEMPT
    else -- a counter of another version of the rule
      if string.byte(value, at) == FOLLOWS then
        kind, followsUntil, at = read(FOLLOWER, value, at)
        if followsUntil <= now then return end
        out, counts = out .. pack(FOLLOWER, kind, followsUntil), not exempt
      end
      kind = string.byte(value, at)
    end

    local counter, before, used, ending, _
    if kind == FIXED_WINDOW or kind > LEAKY_BUCKET then
      local storedKind, storedPer, ends, from, to, held = kind, per, 0, 0, 0, 0
      used = 0
      if at then storedKind, storedPer, ends, from, to, used, held, at = read(WINDOW, value, at) end
      if storedKind ~= kind or per and storedPer ~= per then return end
      ending = kind == BILLING_PERIOD and math.max(ends, to) + BILLING_LIFE or from < ends and ends or from + storedPer
      if ending <= now then from, to, used, held = 0, 0, 0, 0 end
      if role and kind ~= FIXED_WINDOW then -- a period
        if kind == BILLING_PERIOD and value ~= '' then
          if ends <= now and (used == 0 or ends == 0 or endsAt > ends) then return end
        elseif ends ~= endsAt or ends <= now then
          if ends > now or from > 0 or now < opensAt or now >= endsAt then return end
          ends = endsAt
        end
        alive = alive or kind == BILLING_PERIOD and ends > now
      end
      before = used
      if counts and startAt and from > 0 and from <= startAt then
        used = used - (back < used and back or used)
        held = math.min(math.max(held - released, 0), used)
        if used == 0 and settles then from, to = 0, 0 end
      end
      if counts and (added > 0 or opens) then
        if from == 0 then
          from = kind == FIXED_WINDOW and now - now % MILLISECOND or now
          to = from
        end
        if added > 0 and (reserved > 0 or kind ~= FIXED_WINDOW) then to = now end
        used, held = used + added, held + reserved
      end
      if from == 0 then ending = kind == BILLING_PERIOD and ends or 0
      elseif kind == BILLING_PERIOD then ending = math.max(ends, to) + BILLING_LIFE
      else ending = from < ends and ends or from + storedPer end
      counter = pack(WINDOW, kind, storedPer, ends, from, to, used, held)
      if grantsAt and role == TAKES_GRANTS then
        granted, capacity = grants(value, grantsAt, kind ~= FIXED_WINDOW and ends or ending, capacity, needs, before, used, held)
        if not granted then return end
      end
    else
      local source, drained = value, nil
      if at then
        local storedKind, _, _, storedPer, _, rate = read(SERIES, value, at)
        if storedKind ~= kind or per and storedPer ~= per or counts and needs and role and rate ~= opensAt and counters > limits then return end
        per = storedPer
      else
        source = pack(SERIES, kind, 0, 0, per, 0, opensAt, 0, 0)
      end
      counter, _, before, used, ending, drained = series(source, at or 1, now - was, counts, counts and needs and role and opensAt)
      if not counter then return end
      if at then at = _ end
      if kind == LEAKY_BUCKET and role then capacity = capacity > 0 and drained and before + cost or 0 end
      if opens and now + HOLD_LEASE + per > ending then ending = now + HOLD_LEASE + per end
      if per > slack then slack = per end
    end

    if not (used >= 0 and used <= MAX_USED) or not role and not counts and not followsUntil and used == 0 then return end
    if role and counts and needs then
      if capacity == 0 and not granted then return end
      if capacity - used < room then room = capacity - used end
    end
    if ending > life then life = ending end
    out, alive = out .. counter, alive or before > 0
  end
  if at and at ~= #value + 1 or grantsAt and not granted or counters > limits and not alive then return end

  room = room - onHold
  if asks then room = room + units end
  if needs and room < (asks and units or cost) then return nil, nil, asks and room end
  if owner then
    units = action == TOP_UP and (now - wantedAt < WANTED_FOR and cost or math.min(room, most)) or 0
    if mine then holds = holds - 1 end
    if opens then
      others, holds = others .. pack(HOLD, owner, now + HOLD_LEASE, mineTaken + units, mineReleased, mineSpent), holds + 1
      life = math.max(life, now + HOLD_LEASE)
    end
  end
  if granted then out, life = granted .. out, math.max(life, expires) end
  if holds > 0 then out, life = pack(HOLDS, wantedAt, holds) .. others .. out, math.max(life, expires) end
  if life <= now then return '', false, units end

  -- A key that is kept a little longer than it needs has its expiry written less often.
  local keepUntil = life > expires and math.ceil(life + slack / EXPIRY_SLACK)
  sections = (holds > 0 and HAS_HOLDS or 0) + (granted and HAS_GRANTS or 0)
  return pack(HEAD, VERSION, counters, sections, now, keepUntil or expires) .. out, keepUntil, units
end
