"""The SQL of the index. Values that depend on a patient tag are stored in TEMP tables, which are never saved."""

SCHEMA_VERSION = 3
MIN_SERIES_TO_MERGE = 3  # at least this many single-slice series with one merge key are merged into one series
MAX_FRAMES_TO_MERGE = 2  # the frame limit of a single-slice series, whose slice may be stored twice

OPEN_DATABASE = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
DROP_TABLES = "PRAGMA secure_delete = ON; DROP TABLE IF EXISTS read_batches; DROP TABLE IF EXISTS batch_entries;"
CREATE_TABLES = f"""
PRAGMA user_version = {SCHEMA_VERSION};
CREATE TABLE IF NOT EXISTS read_batches (key TEXT PRIMARY KEY, ignored_count);
CREATE TABLE IF NOT EXISTS batch_entries (
    batch, source, key, kind, payload, series_number, frame_count, content_sum, location_sum,
    sample, digest_sum, study_uid, first_file
);
CREATE TEMP TABLE current_batches (key TEXT PRIMARY KEY);
CREATE TEMP TABLE grouping_keys (first_file TEXT PRIMARY KEY, series, merge_key, patient);
CREATE TEMP TABLE item_entries (entry INTEGER PRIMARY KEY, item, series, merge_key, patient, frame_count);
CREATE INDEX item_entries_by_item ON item_entries (item);
CREATE TEMP TABLE items (
    item, key, kind, source, frame_count, content_sum, location_sum, checksum, study_scope, patient, study_qualifier
);
CREATE INDEX items_by_key ON items (key);
"""

# An entry belongs to the item of its series. Single-slice series that have the same merge key form one item.
_GROUP_ENTRIES = f"""
INSERT INTO item_entries
SELECT batch_entries.rowid, coalesce(series, key), series, merge_key, patient, frame_count
FROM batch_entries LEFT JOIN grouping_keys USING (first_file);
WITH single_slice_series AS (
    SELECT item, merge_key FROM item_entries GROUP BY item
    HAVING sum(frame_count) <= {MAX_FRAMES_TO_MERGE} AND merge_key IS NOT NULL
)
UPDATE item_entries SET item = merge_key
WHERE item IN (SELECT item FROM single_slice_series)
AND merge_key IN (SELECT merge_key FROM single_slice_series GROUP BY merge_key
    HAVING count(*) >= {MIN_SERIES_TO_MERGE});
"""
_INSERT_ITEMS = """
INSERT INTO items
SELECT item, coalesce(key, checksum), kind, source, frame_count, content_sum, location_sum, checksum,
    study_scope, patient, ''
FROM (
    SELECT item, key, kind, min(source) AS source, min(series_number) AS series_number,
        sum(batch_entries.frame_count) AS frame_count,
        sum(content_sum) AS content_sum, sum(location_sum) AS location_sum,
        digest(min(sample), sum(digest_sum)) AS checksum,
        coalesce(study_uid, min(source)) AS study_scope, coalesce(patient, '') AS patient
    FROM item_entries JOIN batch_entries ON entry = batch_entries.rowid GROUP BY item
) ORDER BY source, series_number, 2;
"""
# Two patients can have series with equal checksums, or studies with equal UIDs.
_SEPARATE_PATIENTS = """
UPDATE items SET key = (
    SELECT digest(items.checksum, min(first_file))
    FROM item_entries JOIN batch_entries ON entry = batch_entries.rowid WHERE item_entries.item = items.item
) WHERE key IN (SELECT key FROM items GROUP BY key HAVING count(*) > 1);
UPDATE items SET study_qualifier = first_key FROM (
    SELECT study_scope, patient, min(key) AS first_key, count(*) OVER (PARTITION BY study_scope) AS patient_count
    FROM items WHERE frame_count > 0 GROUP BY study_scope, patient
) AS studies
WHERE patient_count > 1 AND frame_count > 0
AND (items.study_scope, items.patient) = (studies.study_scope, studies.patient);
"""
BUILD_ITEMS = _GROUP_ENTRIES + _INSERT_ITEMS + _SEPARATE_PATIENTS

SELECT_ITEMS = """
SELECT item, key, kind, source, frame_count, content_sum, location_sum, checksum, study_qualifier FROM items
"""
SELECT_PAYLOADS = """
SELECT payload, series, merge_key, patient FROM item_entries JOIN batch_entries ON entry = batch_entries.rowid
WHERE item = ? ORDER BY source, payload
"""
SELECT_FIRST_FILES = """
SELECT batch, json_group_array(json(first_file)) FROM batch_entries WHERE first_file IS NOT NULL GROUP BY batch
"""
SELECT_BATCHES_WITHOUT_KEYS = """
SELECT batch FROM batch_entries
WHERE first_file IS NOT NULL AND first_file NOT IN (SELECT first_file FROM grouping_keys)
"""
