//! What format 1 stored and said, which every later version must open and speak. `tests/format-1/README.md` says more.

mod busy;
mod recording;

use std::fs;
use std::path::{Path, PathBuf};

use intertie::key_in;
use intertie_net::bare::BareLink;
use intertie_protocol::{Message, Opening, Progress, codec};
use serde_json::Value;

use crate::harness::Site;

const SOUTH: &str = "south --cpus 8";
const LISTINGS: [&str; 7] = [
    "jobs",
    "contract list",
    "agreement list",
    "reservation list",
    "ledger balance",
    "vo show atlas",
    "key list",
];

fn fixture_of(format: u32, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/format-{format}/{name}"))
}

fn fixture(name: &str) -> PathBuf {
    fixture_of(1, name)
}

/// A recorded site, with the config of a new one. None of its files is swept away for its age.
fn unpacked(flags: &str, archive: &Path) -> Site {
    let site = Site::new(&format!("{flags} --isolation none"));
    site.edit_config("# longest_wait = \"30d\"", "longest_wait = \"3650d\"");
    site.edit_config("# keep_results = \"30d\"", "keep_results = \"3650d\"");
    site.shell(&format!("rm -r site/keys site/store; tar -xzmf {}", archive.display()));
    site
}

fn stored() -> Site {
    unpacked(SOUTH, &fixture("site.tar.gz"))
}

/// Starts the daemon with its clock at that time. Returns `false` without libfaketime.
fn start_at(site: &mut Site, then: jiff::Timestamp) -> bool {
    crate::clocks::fake(site, &format!("{:+}", then.as_second() - jiff::Timestamp::now().as_second()))
}

/// A later version may show more.
#[track_caller]
fn assert_holds(new: &Value, old: &Value) {
    match old {
        Value::Object(fields) => fields.iter().for_each(|(name, field)| assert_holds(&new[name], field)),
        Value::Array(items) => {
            assert_eq!(new.as_array().map(Vec::len), Some(items.len()), "{new} is not {old}");
            items.iter().enumerate().for_each(|(index, item)| assert_holds(&new[index], item));
        }
        _ => assert_eq!(new, old),
    }
}

fn assert_whole(site: &mut Site) {
    site.start();
    let shown: Value = serde_json::from_slice(&fs::read(fixture("listings.json")).unwrap()).unwrap();
    LISTINGS.iter().for_each(|listing| assert_holds(&site.json(listing), &shown[listing]));
    site.say("store check").ok();
    fs::write(site.home().join("ledger"), site.say("ledger export").ok()).unwrap();
    site.say("verify ledger").ok();
    assert_eq!(site.say("run -- echo works").ok(), "works\n");
}

#[test]
fn a_stored_site_opens_whole() {
    assert_whole(&mut stored());
}

#[test]
fn its_backup_is_restored_and_its_config_and_exports_are_read() {
    let mut site = stored();
    site.say("restore backup.jsonl").ok();
    assert_whole(&mut site);
    for command in ["verify ledger.json", "verify contract.json", "policy check old-site.toml"] {
        site.say(command).ok();
    }
}

fn progress(frame: &[u8]) -> Option<Progress> {
    if let Ok(Message::Status(status)) = codec::decode(frame) { Some(status.progress) } else { None }
}

/// Says each frame as the site `north`, and waits for the answer that moves the contract on.
fn converse(site: &Site, [hello, propose, permit]: &[Vec<u8>; 3]) -> [Vec<u8>; 3] {
    let mut link =
        BareLink::open(&site.address(), key_in(&site.home().join("north")).unwrap().secret()).unwrap();
    let mut say = |frame: &[u8], is_answer: fn(&[u8]) -> bool| {
        link.send(frame).unwrap();
        (0..100).map(|_| link.receive().unwrap()).find(|frame| is_answer(frame)).unwrap()
    };
    [
        say(hello, |frame| matches!(codec::decode(frame), Ok(Opening::Hello { oldest: 1, .. }))),
        say(propose, |frame| progress(frame) == Some(Progress::Ready)),
        say(permit, |frame| matches!(progress(frame), Some(Progress::Ended(_)))),
    ]
}

#[test]
fn a_recorded_partner_gets_its_job_run() {
    let (mut site, recording) = (stored(), fs::read_to_string(fixture("exchange.txt")).unwrap());
    let marked = |mark| recording.lines().filter_map(move |line| line.strip_prefix(mark));
    let frames =
        |mark| marked(mark).map(|line| hex::decode(line).unwrap()).collect::<Vec<_>>().try_into().unwrap();
    let then: jiff::Timestamp = marked("at ").next().unwrap().parse().unwrap();
    if !start_at(&mut site, then) {
        return;
    }
    let (answers, recorded): (_, [_; 3]) = (converse(&site, &frames("> ")), frames("< "));
    let outcome = |frame| match progress(frame) {
        Some(Progress::Ended(receipt)) => {
            (receipt.contract, receipt.permit, receipt.outcome.ending, receipt.outcome.stdout)
        }
        other => panic!("{other:?} is no end"),
    };
    assert_eq!(
        (progress(&recorded[1]), outcome(&recorded[2])),
        (progress(&answers[1]), outcome(&answers[2]))
    );
}
