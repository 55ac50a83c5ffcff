-- Backend.count_leases and list_leases. KEYS[1] is the sorted set of leases.
-- To count, ARGV is the least score of a holder. It returns how many have lapsed, then each holder's score and count.
-- To list, ARGV is a holder's score, or nothing for the lapsed, and the most names to return.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

if ARGV[2] then
  local lapsed = ARGV[1] == ''
  return redis.call('ZRANGEBYSCORE', KEYS[1], lapsed and '-inf' or ARGV[1], lapsed and now or ARGV[1], 'LIMIT', 0, ARGV[2])
end

local counts, from = {redis.call('ZCOUNT', KEYS[1], '-inf', now)}, ARGV[1]
while true do
  local score = redis.call('ZRANGEBYSCORE', KEYS[1], from, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
  if not score then return counts end
  counts[#counts + 1] = score
  counts[#counts + 1] = redis.call('ZCOUNT', KEYS[1], score, score)
  from = '(' .. score
end
