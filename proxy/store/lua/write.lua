-- The frame of every script that writes. The script itself comes before it, as the function `run`.
-- The last of ARGV has three words: the earliest and the latest time at which it may run, and its ending. That is
-- 'wait' if WAIT will follow, 'info' to have INFO replication returned beside the answer, or nothing.
-- Returns 1 or 0, as `run` returns true or false, or -1 if it did not run.
local earliest, latest, ending = string.match(ARGV[#ARGV], '(%d+) (%d+) (%a*)')
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
if now < tonumber(earliest) or now > tonumber(latest) then return -1 end

local answer = run(now) and 1 or 0

-- WAIT covers only what this connection wrote, but the answer may rest on another's write, or on an earlier try.
if ending == 'wait' then
  redis.call('DEL', KEYS[2]) -- A full Redis refuses a script only if its first write could grow it.
  redis.call('SET', KEYS[2], '')
  redis.call('DEL', KEYS[2])
elseif ending == 'info' then
  local info = redis.pcall('INFO', 'replication')
  return {answer, type(info) == 'string' and info or ''}
end
return answer
