-- One operation on one stored value.

-- The batch's LIMIT records, and those that have been read, by their place in it.
local rules, limitAt = ARGV[3], {}
-- The heads of values without sections, by their number of counters.
local heads = {}

-- Reads a counter that another version of the rule has left, as if it had a limit without a
-- capacity. A follower counts unless the call is exempt from a limit; any other only runs out.
local function spare(out, value, at, rule, limits)
  local role = EXEMPT
  local follows, followsUntil, stop = read(FOLLOWER, value, at)
  if follows == FOLLOWS then
    if followsUntil <= now then return end
    out, at, role = out .. sub(value, at, stop - 1), stop, COUNTS
    for i = 0, limits - 1 do
      if limitAt[rule + i * LIMIT_SIZE][ROLE] == EXEMPT then role = EXEMPT end
    end
  end
  local kind, per = read(COUNTER, value, at)
  return out, at, {kind, role, per}, follows == FOLLOWS
end

-- Reads the holds. They are in no window, and count against every limit until their units
-- are reported. Returns those of other owners, their number and units, when units were last
-- wanted, where the section ends, and the owner's own totals.
local function readHolds(value, at, owner)
  local wantedAt, holds, p = read(HOLDS, value, at)
  local others, n, onHold, ownTaken, ownReleased, ownSpent, ownOverage = '', 0, 0, nil, nil, nil, nil
  for _ = 1, holds do
    local whose, leaseEnd, holdTaken, holdReleased, holdSpent, holdOverage, stop = read(HOLD, value, p)
    if whose == owner then
      ownTaken, ownReleased, ownSpent, ownOverage = holdTaken, holdReleased, holdSpent, holdOverage
    else
      if leaseEnd + LAPSED_HOLD_LIFE <= now then return end
      if leaseEnd > now and holdTaken > holdReleased then onHold = onHold + holdTaken - holdReleased end
      others, n = others .. sub(value, p, stop - 1), n + 1
    end
    p = stop
  end
  return others, n, onHold, wantedAt, p, ownTaken, ownReleased, ownSpent, ownOverage
end

-- The billing record of the value at hand, and the BALANCE of its operation. Both are nil for most.
local billing, balance

-- Returns the count of a period with the overage that it has had, or nothing if the key's
-- billing has to change. That includes a key that has less than its ledger.
local function billed(limit, ends, before, onHold)
  local start, periodEnd, allowance, overage, opening, seqPlusOne = unpack(billing)
  if periodEnd ~= ends or limit[STARTS_AT] ~= start and limit[STARTS_AT] > 0 or allowance ~= limit[OVERAGE] then return end
  if balance then
    local seq, useStart, useEnd, units = unpack(balance)
    if seqPlusOne <= seq then return end
    if seqPlusOne == seq + 1 and useStart == start and useEnd == ends and before + onHold < units + opening then return end
  end
  return limit[CAPACITY] + overage
end

-- Applies the operation to the counters from value[at] on. Returns out with them appended,
-- the room that is left, until when the key must be kept, and the grants.
local function count(out, value, at, counters, elapsed, rule, limits, grantsAt, onHold, most)
  local room, life, alive, granted = MAX_EXACT, 0, false, nil
  for i = 1, counters do
    local limit, follows, before, used, ending, capacity, ends
    if i <= limits then
      local p = rule + (i - 1) * LIMIT_SIZE
      limit = limitAt[p]
      if not limit then
        limit = {read(LIMIT, rules, p)}
        limitAt[p] = limit
      end
    else
      out, at, limit, follows = spare(out, value, at, rule, limits)
      if not out then return end
    end
    local kind = limit[KIND]
    out, at, before, used, ending, capacity, ends = (kind ~= FIXED_WINDOW and kind <= LEAKY_BUCKET and series or window)(out, value, at, limit, elapsed, counters > limits)
    if not (out and used >= 0 and used <= MAX_USED) then return end

    if limit[ROLE] == TAKES_GRANTS then
      if billing then
        capacity = billed(limit, ends, before, onHold)
        if not capacity then return end
      elseif limit[OVERAGE] + limit[STARTS_AT] > 0 then
        return
      end
      if grantsAt then
        local kept
        granted, capacity, kept = grants(value, grantsAt, kind == FIXED_WINDOW and ending or ends, capacity, before, used, out)
        if not granted then return end
        if kept > ending then ending = kept end
      elseif limit[CAPACITY] == 0 and used > before then
        return -- Go notes a wallet's debt
      end
      if limit[OVERAGE] > 0 and used + onHold + most > capacity then return end -- Go marks overage
    end
    if not capacity then
      if used == 0 and not follows then return end
    elseif needs and limit[ROLE] ~= EXEMPT then
      if capacity == 0 and not granted then return end
      if capacity - used < room then room = capacity - used end
    end
    if ending > life then life = ending end
    if before > 0 or kind == BILLING_PERIOD and capacity and ends > now then alive = true end
  end
  if at and at ~= #value + 1 or counters > limits and not (alive or holding or grantsAt or billing) then return end
  return out, room, life, granted
end

-- Applies an operation for `units`, whose further records begin at ops[p]. Returns the value,
-- until when to keep it if that has to change, and the units taken. For a call that does
-- not fit, it returns only the last: how many would have.
local function change(value, action, rule, limits, cost, units, ops, p, hasBalance)
  local version, counters, sections, was, at = VERSION, limits, 0, now, nil
  if value ~= '' then
    version, counters, sections, was, at = read(HEAD, value)
    if version ~= VERSION or sections >= HAS_QUEUE or was > now or counters < limits then return end
  end
  local owner, ownTaken, ownReleased, ownSpent, ownOverage, most, validUntil
  startAt, released, added, reserved, needs, leased, holding, extends = nil, 0, units, action == RESERVE and units or 0, cost, false, false, not at
  billing, balance = nil, nil
  if hasBalance then
    if sections < HAS_BILLING then return end
    balance, p = {read(BALANCE, ops, p)}, p + BALANCE_SIZE
  end
  if action == SETTLE then
    startAt, taken, back, released, added, validUntil = read(SETTLEMENT, ops, p)
    if now >= validUntil then return end
    needs = nil
  elseif action > SETTLE then
    owner, ownTaken, ownReleased, ownSpent, ownOverage, most, validUntil = read(REPORT, ops, p)
    added, needs, leased = 0, action == TOP_UP and cost, action ~= CLOSE
  end

  local out, room, life, granted
  if sections == 0 and not owner then
    out = heads[counters]
    if not out then
      out = pack(HEAD, VERSION, counters, 0, now)
      heads[counters] = out
    end
    out, room, life = count(out, value, at, counters, now - was, rule, limits, nil, 0, 0)
    if not out then return end
  else
    local holds, n, onHold, wantedAt, storedTaken, storedReleased, storedSpent, storedOverage = '', 0, 0, 0, nil, nil, nil, nil
    local billingAt = at
    if sections >= HAS_BILLING then
      billing, at, sections = {read(BILLING, value, at)}, at + BILLING_SIZE, sections - HAS_BILLING
      if billing[BILLING_KEPT] <= now then return end
    end
    if sections % (2 * HAS_HOLDS) == HAS_HOLDS then
      holds, n, onHold, wantedAt, at, storedTaken, storedReleased, storedSpent, storedOverage = readHolds(value, at, owner)
      if not holds then return end
    end
    if storedTaken then
      added = math.max(ownSpent - storedSpent, 0)
      ownTaken, ownReleased, ownSpent, ownOverage = storedTaken, math.max(ownReleased, storedReleased), storedSpent + added, storedOverage
      if added > 0 and now >= validUntil then return end
    elseif owner and action ~= TOP_UP then
      return
    end
    if owner then onHold = onHold + math.max(ownTaken - ownReleased, 0) end
    holding = n > 0 or leased

    local grantsAt = sections >= HAS_GRANTS and at
    if grantsAt then at = at + GRANTS_SIZE + string.byte(value, at + (GRANTS_SIZE - 1)) * LOT_SIZE end
    out, room, life, granted = count('', value, at, counters, now - was, rule, limits, grantsAt, onHold + (owner and added or 0), most or 0)
    if not out or grantsAt and not granted then return end
    room = room - onHold
    if owner then
      if needs and room < cost then return end
      units = needs and (now - wantedAt < WANTED_FOR and cost or math.min(room, most)) or 0
    end
    if leased then
      holds, n, extends = holds .. pack(HOLD, owner, now + HOLD_LEASE, ownTaken + units, ownReleased, ownSpent, ownOverage), n + 1, true
    end
    if holding then holds, life = pack(HOLDS, wantedAt, n) .. holds, math.max(life, now + HOLD_LEASE) end
    sections = (holding and HAS_HOLDS or 0) + (granted and HAS_GRANTS or 0)
    if billing then
      holds, sections = sub(value, billingAt, billingAt + (BILLING_SIZE - 1)) .. holds, sections + HAS_BILLING
      life = math.max(life, billing[BILLING_KEPT])
    end
    out = pack(HEAD, VERSION, counters, sections, now) .. holds .. (granted or '') .. out
  end
  if room < 0 and needs then return nil, nil, room + units end
  if life <= now then return '', false, units end
  return out, extends and life, units
end

-- Does what change does to most keys, in less of Redis's time: it adds units to an open
-- window that has room and is all that the key holds. Otherwise it returns nothing.
local function addToWindow(value, limit, units, reserve)
  local version, counters, sections, was, kind, per, seen, ends, from, to, used, held = read(LONE_WINDOW, value)
  if version == VERSION and counters == 1 and sections == 0 and was <= now
    and limit[ROLE] == TAKES_GRANTS and limit[OVERAGE] + limit[STARTS_AT] == 0
    and kind == limit[KIND] and per == limit[PER] and seen == limit[CAPACITY] + 1 and ends == limit[ENDS_AT]
    and from > 0 and now < (kind == FIXED_WINDOW and from + per or ends) and used >= 0 and used + units < seen then
    return pack(LONE_WINDOW, VERSION, 1, 0, now, kind, per, seen, ends, from, (reserve or kind ~= FIXED_WINDOW) and now or to,
      used + units, reserve and held + units or held)
  end
end
