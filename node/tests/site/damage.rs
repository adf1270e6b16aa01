//! Stores that are damaged, old, or from a newer version.

use std::fs;
use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::{Said, Site, settled, signal, until};

/// What a daemon lists on the store as it is, or else how it ends.
fn serve(site: &Site) -> Result<[String; 3], Said> {
    let mut daemon = site.command("serve").stdout(Stdio::null()).spawn().unwrap();
    until(|| daemon.try_wait().unwrap().is_some() || site.say("status").status == 0);
    if daemon.try_wait().unwrap().is_some() {
        return Err(daemon.wait_with_output().unwrap().into());
    }
    let lists =
        ["jobs", "contract list", "agreement list"].map(|list| site.say(&format!("--json {list}")).ok());
    signal(&daemon, Signal::KILL);
    daemon.wait().unwrap();
    Ok(lists)
}

#[test]
fn of_sixty_truncations_and_bit_flips_none_panics_or_hides_a_loss() {
    let (mut north, mut south) = Site::pair("cpus=8");
    (0..12).for_each(|number| drop(north.say(&format!("run --cpus {} -- true", 1 + number % 2)).ok()));
    settled(&north, &south);
    assert_eq!([north.end(Signal::TERM), south.end(Signal::TERM)], [Some(0); 2]);
    let whole = serve(&north).unwrap();
    north.shell("mkdir whole; cp -a site/store site/store.mark whole");

    let (mut rng, mut noticed) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..60 {
        north.shell("rm -r site/store; cp -a whole/* site");
        let mut files: Vec<_> =
            north.dir().join("store").read_dir().unwrap().map(|one| one.unwrap().path()).collect();
        files.retain(|file| file.is_file() && file.ends_with("db") == (round % 6 < 4));
        files.sort();
        let file = rng.choice(files).unwrap();
        let mut bytes = fs::read(&file).unwrap();
        // Much of the log is still blank.
        let at = rng.choice((0..bytes.len()).filter(|at| bytes[*at] != 0).collect::<Vec<_>>()).unwrap();
        if round % 2 == 0 {
            bytes.truncate(at)
        } else {
            bytes[at] ^= 1 << rng.u8(..8)
        }
        fs::write(&file, bytes).unwrap();
        match serve(&north) {
            Ok(lists) => assert_eq!(lists, whole, "round {round}: {file:?} at {at}"),
            Err(said) => {
                said.refused(&["is damaged", "intertie restore"]);
                assert!(!said.stderr.contains("panicked"), "{said:?}");
                noticed += 1;
            }
        }
    }
    eprintln!("{noticed} of 60 were refused, and the rest had lost nothing");
    assert!(noticed >= 20, "only {noticed} of the changes reached anything");
}

#[test]
fn an_older_or_missing_store_is_refused() {
    let mut site = Site::serving("north --cpus 1");
    site.end(Signal::TERM);
    site.shell("cp -a site/store old");
    site.start();
    site.say("run -- true").ok();
    site.say("store check").ok();
    site.end(Signal::TERM);
    site.say("store check").ok();

    site.shell("rm -r site/store");
    site.say("serve").refused(&["it is missing", "intertie restore"]);
    site.shell("cp -a old site/store");
    ["serve", "store check", "backup file"]
        .iter()
        .for_each(|line| site.say(line).refused(&["an older copy"]));
    site.say("restore --from-store").ok();
    site.start();
    assert_eq!(site.say("run -- echo back").ok(), "back\n");
}

#[test]
fn a_store_or_backup_from_a_newer_version_says_so_and_is_left_alone() {
    let site = Site::new("north --cpus 1");
    site.say("backup file").ok();
    site.shell("sed -i s,intertie-backup/2,intertie-backup/3, file");
    site.say("restore file").refused(&["intertie-backup/3", "upgrade", "nothing has changed"]);

    let store = sled::open(site.dir().join("store")).unwrap();
    store.insert("format", &3u32.to_le_bytes()).unwrap();
    store.flush().unwrap();
    drop(store);
    until(|| site.say("serve").stderr.contains("has format 3 from a newer Intertie"));
}
