-- Backend.apply, within write.lua. KEYS[1] is the partition's prefix.
-- ARGV[1] is the transaction as JSON: its guards, its writes, whether a full Redis is to take it, and its first steps.
-- A step is a prefix, guards, writes and whether it is optional. The `data` of a write is an index of ARGV.
-- A row is a hash: s state, d data, p parent, u uses, n number, e expiry. An index is a sorted set.
local NEVER, ROW_OVERHEAD = 2 ^ 46, 256
local prefix

local function expire(key, expires)
  redis.call('HSET', key, 'e', expires)
  if expires < NEVER then redis.call('PEXPIREAT', key, expires) else redis.call('PERSIST', key) end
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

local function add_size(bytes)
  if redis.call('HINCRBY', prefix .. 'size', 'n', bytes) <= 0 then
    redis.call('DEL', prefix .. 'size')
  elseif redis.call('HSETNX', prefix .. 'size', 's', '') == 1 then
    expire(prefix .. 'size', NEVER)
  end
end

local function share(key, parent, wanted, data)
  local uses, known, all = redis.call('HGET', key, 'u'), {}, {}
  if not uses then
    redis.call('HSET', key, 's', '', 'p', parent, 'u', '', 'd', data, 'e', NEVER)
    add_size(#data + ROW_OVERHEAD)
  end
  for name in string.gmatch(uses or '', '%S+') do known[name], all[#all + 1] = true, name end
  local before = #all
  for name in string.gmatch(wanted, '%S+') do
    if not known[name] then
      known[name], all[#all + 1] = true, name
      redis.call('HINCRBY', prefix .. name, 'n', 1)
    end
  end
  if #all > before then redis.call('HSET', key, 'u', table.concat(all, ' ')) end
end

local function release(name)
  local row = redis.call('HMGET', prefix .. name, 's', 'n')
  local unused = row[1] and tonumber(row[2] or 0) <= 0 and {name} or {}
  while #unused > 0 do
    local key = prefix .. table.remove(unused)
    local uses, size = redis.call('HGET', key, 'u'), redis.call('HSTRLEN', key, 'd')
    redis.call('DEL', key)
    if uses then add_size(-size - ROW_OVERHEAD) end
    for used in string.gmatch(uses or '', '%S+') do
      if redis.call('HINCRBY', prefix .. used, 'n', -1) <= 0 then unused[#unused + 1] = used end
    end
  end
end

local function holds(guards)
  for _, guard in ipairs(guards) do
    local state = redis.call('HGET', prefix .. guard[1], 's') or cjson.null
    if state ~= guard[2] and (guard[2] ~= '*' or state == cjson.null) then return false end
  end
  return true
end

local function make(write)
  local kind, key = write[1], prefix .. write[2]
  if kind == 'Put' then
    redis.call('HSET', key, 's', write[3], 'p', write[4], 'u', write[5], 'd', ARGV[write[6]])
  elseif kind == 'Renew' then
    renew(write[2], write[3])
  elseif kind == 'SetState' then
    if redis.call('EXISTS', key) == 1 then redis.call('HSET', key, 's', write[3]) end
  elseif kind == 'Delete' then
    redis.call('DEL', key)
  elseif kind == 'Increment' then
    if redis.call('HINCRBY', key, 'n', write[3]) <= 0 then
      redis.call('DEL', key)
    elseif redis.call('HSETNX', key, 's', '') == 1 then
      redis.call('HSET', key, 'd', ARGV[write[4]])
    end
  elseif kind == 'Share' then
    share(key, write[3], write[4], ARGV[write[5]])
  elseif kind == 'Release' then
    release(write[2])
  elseif kind == 'AddMember' then
    for _, index in ipairs(write[3]) do redis.call('ZADD', prefix .. index, 0, write[2]) end
  elseif kind == 'RemoveMember' then
    for _, index in ipairs(write[3]) do redis.call('ZREM', prefix .. index, write[2]) end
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

local transaction = cjson.decode(ARGV[1])
local even_when_full, steps, passed = transaction[3], transaction[4] or {}, {}
steps[#steps + 1] = {KEYS[1], transaction[1], transaction[2], false}

for _, step in ipairs(steps) do
  prefix = step[1]
  if holds(step[2]) then
    passed[#passed + 1] = step
  elseif not step[4] then
    return false
  end
end

-- A full Redis refuses a script only if its first write could grow it.
if even_when_full then redis.call('DEL', prefix .. 'nothing') end

for _, step in ipairs(passed) do
  prefix = step[1]
  for _, write in ipairs(step[3]) do make(write) end
end
return true
