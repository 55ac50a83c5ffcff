"""The SQL that reads rows and makes each kind of write, within a transaction that is open."""

from sqlite3 import Connection

from proxy.store import backend
from proxy.store.backend import (
    ANY,
    NEVER,
    ROW_OVERHEAD,
    SHARED_SIZE,
    Guard,
    Head,
    Row,
    Step,
    Transaction,
    Write,
    now_ms,
)

AT = "WHERE tree = ? AND key = ?"
_ROW = f"SELECT state, data, parent, uses, number FROM rows {AT} AND expires > ?"
_DROP_EXPIRED = f"DELETE FROM rows {AT} AND expires BETWEEN 0 AND ?"
_NOT_RENEWED = -(1 << 40)
"""The expiry of a new row. It is stored as wide as a real one, so that setting that does not copy the whole row."""


def read_row(db: Connection, partition: str, key: str) -> Row | None:
    found = db.execute(_ROW, (partition, key, now_ms())).fetchone()
    return Row(*found) if found else None


def data_size(db: Connection, partition: str, key: str) -> int | None:
    found = db.execute(f"SELECT length(data) FROM rows {AT} AND expires > ?", (partition, key, now_ms())).fetchone()
    return found[0] if found else None


def read_head(db: Connection, partition: str, key: str) -> Head | None:
    query = f"SELECT state, uses, length(data), expires FROM rows {AT} AND expires > ?"
    found = db.execute(query, (partition, key, now_ms())).fetchone()
    return Head(*found) if found else None


def apply(db: Connection, partition: str, transaction: Transaction) -> bool:
    passed = []
    for step in (*transaction.first, Step(partition, transaction.writes, transaction.guards)):
        if all(_holds(db, step.partition, guard) for guard in step.guards):
            passed.append(step)
        elif not step.optional:
            return False
    for step in passed:
        for write in step.writes:
            _write(db, step.partition, write)
    return True


def _holds(db: Connection, partition: str, guard: Guard) -> bool:
    found = db.execute(f"SELECT state FROM rows {AT} AND expires > ?", (partition, guard.key, now_ms())).fetchone()
    return guard.state in (found[0], ANY) if found else guard.state is None


def _write(db: Connection, partition: str, write: Write) -> None:
    at = (partition, write.key)
    match write:
        case backend.Put(_, state, parent, uses, data):
            db.execute(_DROP_EXPIRED, (*at, now_ms()))
            db.execute(
                "INSERT INTO rows (tree, key, state, parent, uses, data, expires) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) "
                "ON CONFLICT (tree, key) DO UPDATE SET state = ?3, parent = ?4, uses = ?5, data = ?6",
                (*at, state, parent, uses, data, _NOT_RENEWED),
            )
        case backend.Renew(key, expires):
            _renew(db, partition, key, expires)
        case backend.SetState(state=state):
            db.execute(f"UPDATE rows SET state = ? {AT}", (state, *at))
        case backend.Delete():
            db.execute(f"DELETE FROM rows {AT}", at)
            db.execute(f"DELETE FROM logs {AT}", at)
        case backend.Increment(_, amount, data):
            db.execute(_DROP_EXPIRED, (*at, now_ms()))
            db.execute(
                "INSERT INTO rows (tree, key, number, data, expires) VALUES (?1, ?2, ?3, ?4, ?5) "
                "ON CONFLICT (tree, key) DO UPDATE SET number = number + ?3",
                (*at, amount, data, _NOT_RENEWED),
            )
            db.execute(f"DELETE FROM rows {AT} AND number <= 0", at)
        case backend.Share():
            _share(db, partition, write)
        case backend.Release(key):
            _release(db, partition, key)
        case backend.AddMember(member, indexes):
            db.executemany("INSERT OR IGNORE INTO members VALUES (?, ?, ?)", [(partition, i, member) for i in indexes])
        case backend.RemoveMember(member, indexes):
            db.executemany(f"DELETE FROM members {AT} AND member = ?", [(partition, i, member) for i in indexes])
        case backend.Append(_, end, expires, data):
            _append(db, at, end, expires, data)
        case backend.Publish(topic):
            db.execute("INSERT INTO notices (topic, expires) VALUES (?, ?)", (topic, now_ms() + 10_000))


def _append(db: Connection, at: tuple[str, str], end: int, expires: int, data: bytes) -> None:
    if last := db.execute(f"SELECT reach, expires FROM logs {AT} ORDER BY reach DESC LIMIT 1", at).fetchone():
        if last[1] <= now_ms():
            db.execute(f"DELETE FROM logs {AT}", at)
        elif last[0] >= end:
            return
        elif last[1] != expires:  # A log expires as one.
            db.execute(f"UPDATE logs SET expires = ? {AT}", (expires, *at))
    db.execute("INSERT INTO logs VALUES (?, ?, ?, ?, ?)", (*at, end, expires, data))


def _add_size(db: Connection, partition: str, amount: int) -> None:
    db.execute(
        "INSERT INTO rows (tree, key, number, data, expires) VALUES (?1, ?2, ?3, x'', ?4) "
        "ON CONFLICT (tree, key) DO UPDATE SET number = number + ?3",
        (partition, SHARED_SIZE, amount, NEVER),
    )
    if amount < 0:
        db.execute(f"DELETE FROM rows {AT} AND number <= 0", (partition, SHARED_SIZE))


def _share(db: Connection, partition: str, write: backend.Share) -> None:
    at = (partition, write.key)
    found = db.execute(f"SELECT uses FROM rows {AT}", at).fetchone()
    known = found[0].split() if found else []
    uses = list(dict.fromkeys([*known, *write.uses.split()]))
    if not found:
        insert = "INSERT INTO rows (tree, key, parent, uses, data, expires) VALUES (?, ?, ?, ?, ?, ?)"
        db.execute(insert, (*at, write.parent, " ".join(uses), write.data, NEVER))
        _add_size(db, partition, len(write.data) + ROW_OVERHEAD)
    elif len(uses) > len(known):
        db.execute(f"UPDATE rows SET uses = ? {AT}", (" ".join(uses), *at))
    db.executemany(f"UPDATE rows SET number = number + 1 {AT}", [(partition, key) for key in uses[len(known) :]])


def _release(db: Connection, partition: str, key: str) -> None:
    keys = [key]
    while keys:
        at = (partition, keys.pop())
        if found := db.execute(f"SELECT uses, length(data) FROM rows {AT} AND number <= 0", at).fetchone():
            db.execute(f"DELETE FROM rows {AT}", at)
            _add_size(db, partition, -found[1] - ROW_OVERHEAD)
            keys += (uses := found[0].split())
            db.executemany(f"UPDATE rows SET number = number - 1 {AT}", [(partition, used) for used in uses])


def _renew(db: Connection, partition: str, key: str, expires: int) -> None:
    select = f"SELECT parent, uses FROM rows {AT} AND expires < ? AND (expires <= 0 OR expires > ?)"
    while key and (found := db.execute(select, (partition, key, expires, now_ms())).fetchone()):
        db.execute(f"UPDATE rows SET expires = ? {AT}", (expires, partition, key))
        key, uses = found
        for used in uses.split():
            _renew(db, partition, used, expires)
