pub(crate) mod sample;

use std::path::{Path, PathBuf};

use intertie_core::{Job, Record};
use intertie_protocol::Hash;

use super::{decode, decode_json, encode};
use crate::{FORMAT_KEY, ORDER, RECORD, Store, key, place_of};

fn in_crate(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Each record of format 1 as its bytes, and as its line in a backup.
fn recorded() -> Vec<(Vec<u8>, String)> {
    let text = std::fs::read_to_string(in_crate("../tests/format-1/records.txt")).unwrap();
    let pairs = text.lines().map(|line| line.split_once(' ').unwrap());
    pairs.map(|(digits, json)| (hex::decode(digits).unwrap(), json.into())).collect()
}

fn format_of(store: &Store) -> u8 {
    store.db.get(FORMAT_KEY).unwrap().unwrap()[0]
}

#[test]
fn records_of_format_1_upgrade_from_their_bytes_and_from_their_json() {
    let (recorded, expected) = (recorded(), sample::of_format_1());
    assert_eq!(recorded.len(), expected.len());
    for ((bytes, json), expected) in recorded.iter().zip(expected) {
        assert_eq!(decode(bytes).unwrap(), expected);
        assert_eq!(decode_json(json).unwrap(), expected);
    }
}

/// Until the format is released, `RECORD_VECTORS=1` makes this test write the file anew.
#[test]
fn records_of_format_2_have_their_golden_bytes() {
    let (path, records) = (in_crate("src/format/tests/format-2.txt"), sample::of_format_2());
    let line = |record: &Record| format!("{} {}\n", char::from(record.key().0), hex::encode(encode(record)));
    if std::env::var_os("RECORD_VECTORS").is_some() {
        std::fs::write(&path, records.iter().map(line).collect::<String>()).unwrap();
    }
    let golden = std::fs::read_to_string(path).unwrap();
    assert_eq!(golden.lines().count(), records.len());
    for (golden, record) in golden.split_inclusive('\n').zip(records) {
        assert_eq!(line(&record), golden, "the bytes of {record:?} have changed");
        assert_eq!(decode(&hex::decode(golden[2..].trim()).unwrap()).unwrap(), record);
    }
}

#[test]
fn a_store_of_format_1_keeps_its_format_until_it_is_written_and_its_records_can_be_removed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store");
    let mut all = recorded().into_iter().map(|(bytes, _)| (decode(&bytes).unwrap(), bytes));
    let (old, bytes) = all.find(|(record, _)| record.key().0 == Job::KIND && !record.is_live()).unwrap();
    let made = Store::create(&path).unwrap();
    let mut changes = vec![(key(ORDER, Job::KIND, &place_of(&old).unwrap()), Some(vec![]))];
    made.put(&key(RECORD, Job::KIND, &old.key().1), &bytes, &mut changes).unwrap();
    made.commit(&mut made.write(), changes).unwrap();
    made.db.insert(FORMAT_KEY, &1u32.to_le_bytes()).unwrap();

    let store = Store::new(&path, made.db.clone(), made.read().head, 1).unwrap();
    assert_eq!((store.check().unwrap(), format_of(&store)), (1, 1));
    store.apply(&[Record::ByRule(Hash([0; 32]))]).unwrap();
    assert_eq!((store.check().unwrap(), format_of(&store)), (2, 2));
    assert_eq!(store.remove(Job::KIND, vec![old.clone()]), [old]);
    assert_eq!(store.check().unwrap(), 1);
}

#[test]
fn a_record_of_a_later_format_or_with_an_unknown_feature_is_an_error() {
    let records = sample::of_format_2();
    let job = records.iter().find(|record| matches!(record, Record::Job(job) if job.is_held));
    let mut bytes = encode(job.unwrap());
    let name = bytes.windows(9).position(|part| part == b"same-path").unwrap();
    bytes[name] = b'n';
    assert!(decode(&bytes).unwrap_err().to_string().contains("name-path"));
    bytes[0] += 1;
    assert!(decode(&bytes).unwrap_err().to_string().contains("format 3"));
    assert!(decode(&[]).is_err());
}
