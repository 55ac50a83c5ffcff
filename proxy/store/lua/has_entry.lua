-- Whether a log holds an entry, within write.lua, which makes the answer wait for the replicas.
-- KEYS[1] is the partition's prefix. ARGV: the log's name, the entry's id, and the SHA-1 of its data.
local entry = redis.call('XRANGE', KEYS[1] .. ARGV[1], ARGV[2], ARGV[2])[1]
return entry and redis.sha1hex(entry[2][2]) == ARGV[3]
