//! Records the fixtures of the format that this version writes.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use intertie::key_in;
use intertie_core::Record;
use intertie_protocol::{Message, Opening, Proposal, Signed, Want, Wish, codec};
use rustix::process::Signal;
use serde_json::Value;

use super::{LISTINGS, SOUTH, converse, fixture_of, unpacked};
use crate::harness::{Site, settled, text, until};

const FORMAT: u32 = 2;

#[test]
#[ignore = "it records a new format's fixtures; those of a released format never change"]
fn record() {
    let fixture = |name| fixture_of(FORMAT, name);
    assert!(!fixture("site.tar.gz").exists(), "format {FORMAT} has its fixtures already");
    fs::create_dir_all(fixture("")).unwrap();
    let [mut north, mut south] = Site::line(["north --cpus 1", SOUTH], "--price 3600");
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
        let line: Value = serde_json::from_str(line).unwrap();
        let bytes = BASE64_STANDARD.decode(line["record"].as_str()?).unwrap();
        let Record::Job(job) = intertie_store::format::decode(&bytes).unwrap() else { return None };
        job.task.command.contains(&"echo recorded".into()).then_some(job.task)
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
        codec::encode(&Message::from(want)),
    ];
    let mut site = unpacked(SOUTH, &fixture("site.tar.gz"));
    site.start();
    let pairs = said.iter().zip(converse(&site, &said));
    let lines: String =
        pairs.map(|(said, heard)| format!("> {}\n< {}\n", hex::encode(said), hex::encode(heard))).collect();
    fs::write(fixture("exchange.txt"), format!("at {}\n{lines}", text(&export["summary"]["granted"])))
        .unwrap();
}
