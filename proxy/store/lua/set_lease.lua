-- Backend.set_lease and end_lease, within write.lua. KEYS[1] is the sorted set of leases.
-- ARGV: the name; the holder's score, or else the milliseconds until it lapses, or else neither to end it; and whose it
-- has to be now: '*' anyone's, 'absent', 'lapsed' or a holder's score.
local name, holder, milliseconds, expected = ARGV[1], ARGV[2], ARGV[3], ARGV[4]

local score = tonumber(redis.call('ZSCORE', KEYS[1], name))
local found = not score and 'absent' or score <= now and 'lapsed' or score
if expected ~= '*' and found ~= (tonumber(expected) or expected) then return false end

-- Removing comes first also because a full Redis refuses a script whose first write could grow it.
redis.call('ZREM', KEYS[1], name)
if holder ~= '' then
  redis.call('ZADD', KEYS[1], holder, name)
elseif milliseconds ~= '' then
  redis.call('ZADD', KEYS[1], now + milliseconds, name)
end
return true
