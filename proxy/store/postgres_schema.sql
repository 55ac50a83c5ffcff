-- The tables of the PostgreSQL backend, and the routines that read and change them. It runs as one transaction.
-- Times are milliseconds since the Unix epoch. The collation "C" orders text by its bytes.

-- This comes first, so that of two replicas that set up at once, one fails here and changes nothing.
CREATE TABLE rg_schema (version integer NOT NULL);
INSERT INTO rg_schema VALUES (1);

CREATE TABLE rg_rows (
    expires bigint NOT NULL,
    number bigint NOT NULL DEFAULT 0,
    partition text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    state text NOT NULL DEFAULT '',
    parent text NOT NULL DEFAULT '',
    uses text NOT NULL DEFAULT '',
    data bytea NOT NULL DEFAULT '',
    PRIMARY KEY (partition, key)
) WITH (autovacuum_vacuum_scale_factor = 0.02);

CREATE TABLE rg_logs (
    expires bigint NOT NULL,
    reach bigint NOT NULL,
    partition text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (partition, key, reach)
) WITH (autovacuum_vacuum_scale_factor = 0.02);

CREATE TABLE rg_members (
    partition text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    member text COLLATE "C" NOT NULL,
    PRIMARY KEY (partition, key, member)
) WITH (autovacuum_vacuum_scale_factor = 0.02);

CREATE TABLE rg_leases (name text COLLATE "C" PRIMARY KEY, number bigint NOT NULL);

-- The results of each worker's last batch, so that one whose answer was lost can be sent again.
CREATE TABLE rg_receipts (writer text PRIMARY KEY, batch bigint NOT NULL, results boolean[] NOT NULL, expires bigint NOT NULL);

-- The gateway compresses large records itself.
ALTER TABLE rg_rows ALTER data SET STORAGE EXTERNAL;
ALTER TABLE rg_logs ALTER data SET STORAGE EXTERNAL;

CREATE FUNCTION rg_never() RETURNS bigint LANGUAGE sql IMMUTABLE RETURN 1::bigint << 46;
CREATE FUNCTION rg_row_overhead() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 256;
CREATE FUNCTION rg_milliseconds(moment timestamptz) RETURNS bigint LANGUAGE sql STABLE
    RETURN floor(date_part('epoch', moment) * 1000);
CREATE FUNCTION rg_now() RETURNS bigint LANGUAGE sql STABLE RETURN rg_milliseconds(statement_timestamp());
CREATE FUNCTION rg_words(words text) RETURNS text[] LANGUAGE sql IMMUTABLE
    RETURN array_remove(string_to_array(words, ' '), '');

-- Only the sweep states this condition, so no other query can be planned on these indexes.
CREATE INDEX rg_rows_by_expiry ON rg_rows (expires) WHERE expires < rg_never();
CREATE INDEX rg_logs_by_expiry ON rg_logs (expires) WHERE expires < rg_never();


-- Backend.walk. Its last row has no key, and has the version, the stop and the rest as its state, parent and uses.
-- Being STABLE, it sees one snapshot.
CREATE FUNCTION rg_walk(part text, name text, stops text[], max_bytes bigint, max_row bigint, checkpoint text)
RETURNS TABLE (key text, state text, data bytea, parent text, uses text, number bigint) LANGUAGE plpgsql STABLE AS $$
DECLARE
    bytes bigint := 0;
    stop text := '';
    rest text := '';
BEGIN
    WHILE name <> '' LOOP
        SELECT r.key, r.state, r.data, r.parent, r.uses, r.number INTO key, state, data, parent, uses, number
            FROM rg_rows r WHERE r.partition = part AND r.key = name AND r.expires > rg_now();
        EXIT WHEN NOT FOUND;
        IF name = ANY (stops) THEN
            stop := name;
            EXIT;
        ELSIF max_row > 0 AND length(data) > max_row THEN
            rest := name;
            EXIT;
        END IF;
        RETURN NEXT;
        name := parent;
        bytes := bytes + length(data);
        IF (max_bytes > 0 AND bytes >= max_bytes) OR (checkpoint <> '' AND state = checkpoint) THEN
            rest := name;
            EXIT;
        END IF;
    END LOOP;
    SELECT r.state INTO state FROM rg_rows r WHERE r.partition = part AND r.key = 'version' AND r.expires > rg_now();
    RETURN QUERY SELECT NULL, coalesce(state, ''), NULL::bytea, stop, rest, 0::bigint;
END $$;


-- A row that has been put, but not yet renewed, has the expiry 0.
CREATE FUNCTION rg_renew(part text, names text[], until bigint, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    done integer := 0;
    linked text;
    name text;
BEGIN
    WHILE done < cardinality(names) LOOP
        done := done + 1;
        name := names[done];
        UPDATE rg_rows SET expires = until
            WHERE partition = part AND key = name AND expires < until AND (expires = 0 OR expires > now)
            RETURNING parent || ' ' || uses INTO linked;
        FOREACH name IN ARRAY rg_words(coalesce(linked, '')) LOOP
            names := array_append(names, name);
        END LOOP;
    END LOOP;
END $$;

CREATE FUNCTION rg_add_size(part text, bytes bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO rg_rows AS r (partition, key, expires, number) VALUES (part, 'size', rg_never(), bytes)
        ON CONFLICT (partition, key) DO UPDATE SET number = r.number + bytes RETURNING number INTO bytes;
    IF bytes <= 0 THEN
        DELETE FROM rg_rows WHERE partition = part AND key = 'size';
    END IF;
END $$;

-- This and rg_release return by how many bytes the partition's shared rows have grown.
CREATE FUNCTION rg_share(part text, name text, its_parent text, wanted text, blob bytea) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    known text[];
    added text[] := '{}';
    used text;
BEGIN
    SELECT rg_words(uses) INTO known FROM rg_rows WHERE partition = part AND key = name;
    FOREACH used IN ARRAY rg_words(wanted) LOOP
        CONTINUE WHEN used = ANY (known) OR used = ANY (added);
        added := array_append(added, used);
        UPDATE rg_rows SET number = number + 1 WHERE partition = part AND key = used;
    END LOOP;
    IF known IS NULL THEN
        INSERT INTO rg_rows (partition, key, expires, parent, uses, data)
            VALUES (part, name, rg_never(), its_parent, array_to_string(added, ' '), blob);
        RETURN length(blob) + rg_row_overhead();
    ELSIF added <> '{}' THEN
        UPDATE rg_rows SET uses = array_to_string(known || added, ' ') WHERE partition = part AND key = name;
    END IF;
    RETURN 0;
END $$;

CREATE FUNCTION rg_release(part text, name text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY[name];
    done integer := 0;
    grown bigint := 0;
    its_uses text;
    size bigint;
    users bigint;
BEGIN
    WHILE done < cardinality(names) LOOP
        done := done + 1;
        name := names[done];
        DELETE FROM rg_rows WHERE partition = part AND key = name AND number <= 0
            RETURNING uses, length(data) INTO its_uses, size;
        CONTINUE WHEN NOT FOUND;
        grown := grown - size - rg_row_overhead();
        FOREACH name IN ARRAY rg_words(its_uses) LOOP
            UPDATE rg_rows SET number = number - 1 WHERE partition = part AND key = name RETURNING number INTO users;
            IF users <= 0 THEN
                names := array_append(names, name);
            END IF;
        END LOOP;
    END LOOP;
    RETURN grown;
END $$;

CREATE FUNCTION rg_append(part text, name text, its_reach bigint, until bigint, blob bytea, now bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    last record;
BEGIN
    SELECT reach, expires INTO last FROM rg_logs WHERE partition = part AND key = name ORDER BY reach DESC LIMIT 1;
    IF last.expires <= now THEN
        DELETE FROM rg_logs WHERE partition = part AND key = name;
    ELSIF last.reach >= its_reach THEN
        RETURN;
    ELSIF last.expires <> until THEN  -- A log expires as one.
        UPDATE rg_logs SET expires = until WHERE partition = part AND key = name;
    END IF;
    INSERT INTO rg_logs (partition, key, reach, expires, data) VALUES (part, name, its_reach, until, blob);
END $$;

-- Each write is an array: its kind, its key, and then its fields in order. Its `data` is an index of `blobs`.
CREATE FUNCTION rg_write(part text, writes jsonb, blobs bytea[], now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    write jsonb;
    name text;
    amount bigint;
    until bigint;
    grown bigint := 0;
    is_made boolean := false;
BEGIN
    FOR position IN 0 .. jsonb_array_length(writes) - 1 LOOP
        IF is_made THEN
            is_made := false;
            CONTINUE;
        END IF;
        write := writes -> position;
        name := write ->> 1;
        CASE write ->> 0
        WHEN 'Put' THEN
            -- A new row is written together with the Renew that follows it, or each would leave a dead version.
            until := CASE WHEN writes -> position + 1 ->> 0 = 'Renew' AND writes -> position + 1 ->> 1 = name
                THEN (writes -> position + 1 -> 2)::bigint ELSE 0 END;
            INSERT INTO rg_rows (partition, key, expires, state, parent, uses, data)
                VALUES (part, name, until, write ->> 2, write ->> 3, write ->> 4, blobs[(write -> 5)::integer])
                ON CONFLICT DO NOTHING;
            IF NOT FOUND THEN
                UPDATE rg_rows SET
                    state = write ->> 2, parent = write ->> 3, uses = write ->> 4, data = blobs[(write -> 5)::integer],
                    number = CASE WHEN expires BETWEEN 1 AND now THEN 0 ELSE number END,
                    expires = CASE WHEN expires > now THEN expires ELSE 0 END
                    WHERE partition = part AND key = name;
                IF NOT FOUND THEN  -- It had expired, and the sweep has just taken it.
                    PERFORM rg_write(part, jsonb_build_array(write), blobs, now);
                END IF;
            ELSIF until > 0 THEN
                is_made := true;
                IF write ->> 3 <> '' OR write ->> 4 <> '' THEN
                    PERFORM rg_renew(part, rg_words((write ->> 3) || ' ' || (write ->> 4)), until, now);
                END IF;
            END IF;
        WHEN 'Renew' THEN
            PERFORM rg_renew(part, ARRAY[name], (write -> 2)::bigint, now);
        WHEN 'SetState' THEN
            UPDATE rg_rows SET state = write ->> 2 WHERE partition = part AND key = name;
        WHEN 'Delete' THEN
            DELETE FROM rg_rows WHERE partition = part AND key = name;
            DELETE FROM rg_logs WHERE partition = part AND key = name;
        WHEN 'Increment' THEN
            UPDATE rg_rows SET number = number + (write -> 2)::bigint
                WHERE partition = part AND key = name AND (expires = 0 OR expires > now) RETURNING number INTO amount;
            IF amount IS NULL OR amount <= 0 THEN
                DELETE FROM rg_rows WHERE partition = part AND key = name;
            END IF;
            IF amount IS NULL AND (write -> 2)::bigint > 0 THEN
                INSERT INTO rg_rows (partition, key, expires, number, data)
                    VALUES (part, name, 0, (write -> 2)::bigint, blobs[(write -> 3)::integer]);
            END IF;
        WHEN 'Share' THEN
            grown := grown + rg_share(part, name, write ->> 2, write ->> 3, blobs[(write -> 4)::integer]);
        WHEN 'Release' THEN
            grown := grown + rg_release(part, name);
        WHEN 'AddMember' THEN
            INSERT INTO rg_members SELECT part, jsonb_array_elements_text(write -> 2), name ON CONFLICT DO NOTHING;
        WHEN 'RemoveMember' THEN
            FOR nth IN 0 .. jsonb_array_length(write -> 2) - 1 LOOP
                DELETE FROM rg_members WHERE partition = part AND key = write -> 2 ->> nth AND member = name;
            END LOOP;
        WHEN 'Append' THEN
            PERFORM rg_append(part, name, (write -> 2)::bigint, (write -> 3)::bigint, blobs[(write -> 4)::integer], now);
        WHEN 'Publish' THEN
            PERFORM pg_notify('rg_notices', name);
        END CASE;
    END LOOP;
    IF grown <> 0 THEN
        PERFORM rg_add_size(part, grown);
    END IF;
END $$;

CREATE FUNCTION rg_holds(part text, guards jsonb, now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    name text;
    wanted text;
    actual text;
BEGIN
    FOR position IN 0 .. jsonb_array_length(guards) - 1 LOOP
        name := guards -> position ->> 0;
        wanted := guards -> position ->> 1;
        SELECT state INTO actual FROM rg_rows WHERE partition = part AND key = name AND expires > now;
        IF actual IS DISTINCT FROM wanted AND (actual IS NULL OR wanted IS DISTINCT FROM '*') THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN true;
END $$;

-- Backend.apply. A step is an array of its partition, its guards, its writes and whether it is optional.
CREATE FUNCTION rg_apply(steps jsonb, blobs bytea[], now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    passed integer[] := '{}';
    nth integer;
BEGIN
    FOR position IN 0 .. jsonb_array_length(steps) - 1 LOOP
        IF rg_holds(steps -> position ->> 0, steps -> position -> 1, now) THEN
            passed := array_append(passed, position);
        ELSIF NOT (steps -> position -> 3)::boolean THEN
            RETURN false;
        END IF;
    END LOOP;
    FOREACH nth IN ARRAY passed LOOP
        PERFORM rg_write(steps -> nth ->> 0, steps -> nth -> 2, blobs, now);
    END LOOP;
    RETURN true;
END $$;

-- Backend.set_lease and end_lease. `change` has the lease's name; its holder's number, or else the milliseconds until it
-- lapses, or else neither to end it; and whose it has to be now: '*' anyone's, 'absent', 'lapsed' or a holder's number.
CREATE FUNCTION rg_set_lease(change jsonb, now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    wanted bigint := coalesce((change ->> 'holder')::bigint, now + (change ->> 'milliseconds')::bigint);
    actual text;
BEGIN
    SELECT CASE WHEN number <= now THEN 'lapsed' ELSE number::text END INTO actual
        FROM rg_leases WHERE name = change ->> 'name';
    IF change ->> 'expected' NOT IN ('*', coalesce(actual, 'absent')) THEN
        RETURN false;
    ELSIF wanted IS NULL THEN
        DELETE FROM rg_leases WHERE name = change ->> 'name';
    ELSE
        INSERT INTO rg_leases VALUES (change ->> 'name', wanted) ON CONFLICT (name) DO UPDATE SET number = wanted;
    END IF;
    RETURN true;
END $$;

-- Makes a worker's batch of transactions and changes to leases, once however often it is sent, and only between two
-- times. Outside those it changes nothing, and `results` is null. `now` tells the caller what the clock shows.
--
-- `locks` stand for the partitions. Every batch takes all of its own first, in ascending order, so none can deadlock.
-- It commits by itself, so that neither the commit nor the release of the locks waits for the client.
CREATE PROCEDURE rg_run_batch(
    sender text, serial bigint, earliest bigint, latest bigint, locks integer[], changes jsonb[], blobs bytea[],
    OUT outcomes boolean[], OUT now bigint
) LANGUAGE plpgsql AS $$
DECLARE
    lock_space CONSTANT integer := x'72677731'::integer;
    receipt record;
    change jsonb;
BEGIN
    PERFORM pg_advisory_xact_lock(lock_space, lock) FROM unnest(locks) lock;
    now := rg_milliseconds(clock_timestamp());
    SELECT batch, results INTO receipt FROM rg_receipts WHERE writer = sender;
    IF receipt.batch > serial OR now NOT BETWEEN earliest AND latest THEN
        RETURN;
    ELSIF receipt.batch = serial THEN
        outcomes := receipt.results;
    ELSE
        FOREACH change IN ARRAY changes LOOP
            outcomes := array_append(outcomes, CASE jsonb_typeof(change)
                WHEN 'array' THEN rg_apply(change, blobs, now) ELSE rg_set_lease(change, now) END);
        END LOOP;
    END IF;
    -- This is written for a repeat too, so that its answer also waits for synchronous standbys.
    INSERT INTO rg_receipts VALUES (sender, serial, outcomes, now + 3600000) ON CONFLICT (writer)
        DO UPDATE SET batch = serial, results = outcomes, expires = excluded.expires;
    now := rg_milliseconds(clock_timestamp());
    IF now > latest THEN
        outcomes := NULL;
        ROLLBACK;
    ELSE
        COMMIT;
    END IF;
END $$;

-- Removes up to `most` of the rows, and of the log entries, that expired by `cutoff`. Returns whether more may be left.
-- It skips what a batch has locked, so it waits for nobody.
CREATE FUNCTION rg_sweep(cutoff bigint, most integer) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    rows_removed integer;
    entries_removed integer;
BEGIN
    DELETE FROM rg_rows WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM rg_rows WHERE expires <= cutoff AND expires < rg_never()
            ORDER BY expires LIMIT most FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS rows_removed = ROW_COUNT;
    DELETE FROM rg_logs WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM rg_logs WHERE expires <= cutoff AND expires < rg_never()
            ORDER BY expires LIMIT most FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS entries_removed = ROW_COUNT;
    DELETE FROM rg_receipts WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM rg_receipts WHERE expires <= cutoff FOR UPDATE SKIP LOCKED));
    RETURN most IN (rows_removed, entries_removed);
END $$;
