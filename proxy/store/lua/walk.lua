-- Backend.walk. KEYS[1] is the partition's prefix. ARGV[1] is the start, and ARGV[2] the stops, with spaces between.
-- Returns the version, the stop that was reached, and then five values for each row.
local prefix, name, stops = KEYS[1], ARGV[1], {}
for stop in string.gmatch(ARGV[2], '%S+') do stops[stop] = true end

local found, size = {redis.call('HGET', prefix .. 'version', 's') or '', ''}, 2
while name ~= '' do
  if stops[name] then
    if redis.call('EXISTS', prefix .. name) == 1 then found[2] = name end
    break
  end
  local row = redis.call('HMGET', prefix .. name, 's', 'd', 'p', 'u')
  if not row[1] then break end
  found[size + 1] = name
  for index = 1, 4 do found[size + 1 + index] = row[index] end
  size, name = size + 5, row[3]
end
return found
