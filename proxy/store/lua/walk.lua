-- Backend.walk. KEYS[1] is the partition's prefix.
-- ARGV: the start, the stops with spaces between them, max_bytes, the state of a checkpoint, and max_row.
-- Returns the version, the stop that was reached, the row to go on at, and then five values for each row.
local prefix, name, stops, max_bytes, checkpoint = KEYS[1], ARGV[1], {}, tonumber(ARGV[3]), ARGV[4]
for stop in string.gmatch(ARGV[2], '%S+') do stops[stop] = true end

local found, size, bytes = {redis.call('HGET', prefix .. 'version', 's') or '', '', ''}, 3, 0
while name ~= '' do
  if stops[name] then
    if redis.call('EXISTS', prefix .. name) == 1 then found[2] = name end
    break
  end
  if ARGV[5] ~= '0' and redis.call('HSTRLEN', prefix .. name, 'd') > tonumber(ARGV[5]) then
    found[3] = name
    break
  end
  local row = redis.call('HMGET', prefix .. name, 's', 'd', 'p', 'u')
  if not row[1] then break end
  found[size + 1] = name
  for index = 1, 4 do found[size + 1 + index] = row[index] end
  size, name, bytes = size + 5, row[3] or '', bytes + #(row[2] or '')
  if (max_bytes > 0 and bytes >= max_bytes) or (checkpoint ~= '' and row[1] == checkpoint) then
    found[3] = name
    break
  end
end
return found
