-- Backend.apply, within write.lua. KEYS[1] is the partition's prefix.
-- ARGV[1] is the transaction as JSON: its guards, its writes, and whether a full Redis is to take it.
-- The `data` of a write is an index of ARGV.
-- A row is a hash: s state, d data, p parent, u uses, n number, e expiry.
local prefix = KEYS[1]

local function expire(key, expires)
  redis.call('HSET', key, 'e', expires)
  redis.call('PEXPIREAT', key, expires)
end

local function renew(name, expires)
  while name and name ~= '' do
    local row = redis.call('HMGET', prefix .. name, 's', 'e', 'p', 'u')
    if not row[1] or tonumber(row[2] or 0) >= expires then return end
    expire(prefix .. name, expires)
    for used in string.gmatch(row[4] or '', '%S+') do renew(used, expires) end
    name = row[3]
  end
end

local transaction = cjson.decode(ARGV[1])
local guards, writes, even_when_full = transaction[1], transaction[2], transaction[3]

for _, guard in ipairs(guards) do
  local state = redis.call('HGET', prefix .. guard[1], 's') or cjson.null
  if state ~= guard[2] and (guard[2] ~= '*' or state == cjson.null) then return false end
end

-- A full Redis refuses a script only if its first write could grow it.
if even_when_full then redis.call('DEL', prefix .. 'nothing') end

for _, write in ipairs(writes) do
  local kind, key = write[1], prefix .. write[2]
  if kind == 'Put' then
    redis.call('HSET', key, 's', write[3], 'p', write[4], 'u', write[5], 'd', ARGV[write[6]])
  elseif kind == 'Renew' then
    renew(write[2], write[3])
  elseif kind == 'SetState' then
    redis.call('HSET', key, 's', write[3])
  elseif kind == 'Delete' then
    redis.call('DEL', key)
  elseif kind == 'Increment' then
    if redis.call('HINCRBY', key, 'n', write[3]) <= 0 then
      redis.call('DEL', key)
    elseif redis.call('HSETNX', key, 's', '') == 1 then
      redis.call('HSET', key, 'd', ARGV[write[4]])
    end
  elseif kind == 'Append' then
    local id = string.format('%d-0', write[3])
    if #redis.call('XRANGE', key, id, '+', 'COUNT', 1) == 0 then
      redis.call('XADD', key, id, 'd', ARGV[write[5]])
      redis.call('PEXPIREAT', key, write[4])
    end
  elseif kind == 'Publish' then
    redis.call('PUBLISH', 'rg:notices', write[2])
  end
end
return true
