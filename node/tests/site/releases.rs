//! What format 1 stored and said, which every later version must open and speak. `tests/format-1/README.md` says more.

use std::fs;
use std::path::{Path, PathBuf};

use intertie::bare::{BareLink, key_in};
use intertie_protocol::{Message, Opening, Progress, Proposal, Signed, Want, Wish, codec};
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Site, settled, text, until};

const LISTINGS: [&str; 7] = [
    "jobs",
    "contract list",
    "agreement list",
    "reservation list",
    "ledger balance",
    "vo show atlas",
    "key list",
];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1").join(name)
}

/// The stored site `south`, with the config of a new one.
fn stored() -> Site {
    let site = Site::new("south --cpus 8 --isolation none");
    site.edit_config("# longest_wait = \"30d\"", "longest_wait = \"3650d\"");
    site.shell(&format!("rm -r site/keys site/store; tar -xzf {}", fixture("site.tar.gz").display()));
    site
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
    if !crate::clocks::fake(
        &mut site,
        &format!("{:+}", then.as_second() - jiff::Timestamp::now().as_second()),
    ) {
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

#[test]
#[ignore = "it records a new format's fixtures; those of a released format never change"]
fn record() {
    let [mut north, mut south] = Site::line(["north --cpus 1", "south --cpus 8"], "--price 3600");
    south.shell("head -c 30000 /dev/urandom | base64 -w0 > large");
    let large = fs::read_to_string(south.home().join("large")).unwrap();
    let business = [
        "vo create atlas",
        "vo group add atlas/production",
        "vo member add atlas/production bob",
        "quota set atlas/production cpus=4,cpu-hours=100",
        &format!("run --env LARGE={large} -- true"),
        "run --at north -- echo away",
        "key revoke",
        "run --at north --name second -- true",
    ];
    business.iter().for_each(|line| drop(south.say(line).ok()));
    south.say(&format!("reservation cancel {}", text(&south.json("reserve --cpus 2 --time 1h")["id"]))).ok();
    north.say("run --cpus 2 -- true").ok();
    // Enough to be packed.
    south.say("drain").ok();
    (0..64).for_each(|_| drop(south.say(&format!("job cancel {}", south.submit("--at south -- true"))).ok()));
    south.say("resume").ok();
    let contract = text(&settled(&north, &south)[0]["id"]);
    south.say("ledger statement north").ok();
    until(|| south.list("contract list").iter().all(|one| one["state"] == "settled"));
    let listings: serde_json::Map<_, _> =
        LISTINGS.iter().map(|one| ((*one).into(), south.json(one))).collect();
    fs::write(fixture("listings.json"), format!("{:#}\n", Value::from(listings))).unwrap();
    fs::write(south.home().join("ledger.json"), south.say("ledger export").ok()).unwrap();
    fs::write(south.home().join("contract.json"), south.say(&format!("contract export {contract}")).ok())
        .unwrap();
    south.say("backup backup.jsonl").ok();
    south.end(Signal::TERM);
    south.shell(&format!(
        "mkdir north; cp -a {} north; cp site/site.toml old-site.toml
        tar -czf {} --owner 0 --group 0 site/keys site/store site/store.mark north old-site.toml *.json*",
        north.dir().join("keys").display(),
        fixture("site.tar.gz").display()
    ));

    south.start();
    let job = north.submit("--cpus 2 -- echo recorded");
    let contract = text(&north.json(&format!("job wait {job}"))["contract"]);
    let export = north.json(&format!("contract export {contract}"));
    north.say("backup file").ok();
    north.end(Signal::TERM);
    let task = fs::read_to_string(north.home().join("file")).unwrap().lines().find_map(|line| {
        let task = serde_json::from_str::<Value>(line).unwrap()["Job"]["task"].take();
        task.to_string().contains("echo recorded").then(|| serde_json::from_value(task).unwrap())
    });
    let document = |name| hex::decode(text(&export[name])).unwrap();
    let (proposal, permit) = (
        Signed::<Proposal>::from_bytes(document("proposal")).unwrap(),
        Signed::from_bytes(document("permit")).ok(),
    );
    let want = Want { contract: proposal.id(), permit, task, wish: Wish::Run, received: None };
    let certificate = key_in(&north.dir()).unwrap().certificate().clone();
    let said = [
        codec::encode(&Opening::Hello { oldest: 1, newest: 1, certificate }),
        codec::encode(&Message::Propose { proposal, certificate: None }),
        codec::encode(&Message::Want(want)),
    ];
    let mut site = stored();
    site.start();
    let pairs = said.iter().zip(converse(&site, &said));
    let lines: String =
        pairs.map(|(said, heard)| format!("> {}\n< {}\n", hex::encode(said), hex::encode(heard))).collect();
    fs::write(fixture("exchange.txt"), format!("at {}\n{lines}", text(&export["summary"]["granted"])))
        .unwrap();
}
