use std::fs;

use intertie_host::stamps::Stamp;
use tar::{EntryType, Header};

use super::*;

/// An entry as a hostile host would write it, with no check of its name.
fn entry(kind: EntryType, name: &str, text: &str) -> Vec<u8> {
    let (mut header, is_file) = (Header::new_old(), kind == EntryType::Regular);
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o6644);
    header.set_size(if is_file { text.len() as u64 } else { 0 });
    if !is_file {
        header.set_link_name_literal(text).unwrap();
    }
    header.set_cksum();
    let mut bytes = [&header.as_bytes()[..], if is_file { text.as_bytes() } else { &[] }].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

fn file(name: &str, text: &str) -> Vec<u8> {
    entry(EntryType::Regular, name, text)
}

fn link(name: &str, target: &str) -> Vec<u8> {
    entry(EntryType::Symlink, name, target)
}

fn sent(folder: &Path, names: &[&str]) -> Before {
    let stamp = |name: &&str| ((*name).into(), Stamp::of(&folder.join(name).symlink_metadata().unwrap()));
    let (outputs, script) = (vec![".".into()], Some("job.sh".into()));
    Before { stamps: names.iter().map(stamp).collect(), inputs: vec![], outputs, script }
}

fn deliver_into(into: &Path, before: &Before, job: u8, archive: &[u8]) -> Result<Delivered> {
    let plan = Plan { job: JobId([job; 32]), into, before, unstamped_until: None, deliveries: &[] };
    deliver(&plan, None, &mut &archive[..])
}

/// Every file and link beneath the folder, with its content or its target.
fn tree(folder: &Path) -> BTreeMap<String, String> {
    let entries = walkdir::WalkDir::new(folder).into_iter().map(|entry| entry.unwrap().into_path());
    let describe = |path: PathBuf| {
        let text = path
            .read_link()
            .map(|target| format!("-> {}", target.display()))
            .or_else(|_| fs::read_to_string(&path));
        Some((path.strip_prefix(folder).unwrap().display().to_string(), text.ok()?))
    };
    entries.filter_map(describe).collect()
}

#[test]
fn a_hostile_host_changes_nothing_of_the_users() {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("run");
    fs::create_dir_all(folder.join(".git")).unwrap();
    for name in ["x", "run/.bashrc", "run/.git/config", "run/job.sh", "run/unsent"] {
        fs::write(home.path().join(name), "mine").unwrap();
    }
    std::os::unix::fs::symlink("..", folder.join("up")).unwrap();
    let (before, earlier) = (sent(&folder, &["job.sh"]), tree(home.path()));
    let absolute = home.path().join("x").display().to_string();
    let archive = [
        file("../x", "evil"),
        file(&absolute, "evil"),
        file(".bashrc", "evil"),
        file(".git/hooks/pre-commit", "evil"),
        file("job.sh", "evil"),
        file("unsent", "evil"),
        file("up/x", "evil"),
        link("out", "../x"),
        link("far", &absolute),
        link("through", "up/x"),
        link("hooks", ".git"),
        link("back", "later/.."),
        link("intertie-020202020202", "."),
        link("dir", ".."),
        entry(EntryType::Link, "hard", "../x"),
        entry(EntryType::Fifo, "fifo", ""),
    ];
    let delivered = deliver_into(&folder, &before, 1, &archive.concat()).unwrap();
    let mut now = tree(home.path());
    let aside = now.extract_if(.., |name, _| name.starts_with("run/intertie-010101010101/")).count();
    assert_eq!((now, aside), (earlier, 14));
    assert!(
        delivered.note.contains("\"../x\" (it leads out of the folder)")
            && delivered.note.ends_with("11 more")
    );
    // What is set aside is not written through a link that was set aside before it.
    deliver_into(
        &folder,
        &before,
        1,
        &[link("up2", "../.."), link("dir/../up2/x", "a"), file("up2/.a/x", "evil")].concat(),
    )
    .unwrap();
    assert!(!home.path().join(".a").exists());
}

#[test]
fn a_result_replaces_only_what_was_sent_and_is_unchanged() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    for name in ["same", "edited"] {
        fs::write(folder.join(name), "old").unwrap();
    }
    let before = sent(folder, &["same", "edited"]);
    fs::write(folder.join("edited"), "the user's").unwrap();
    let archive =
        |text| [file("same", text), file("edited", text), file("new", text), link("d/l", "../gone")].concat();
    for (job, text) in [(1, "one"), (1, "one"), (2, "two")] {
        deliver_into(folder, &before, job, &archive(text)).unwrap();
    }
    let expected = [
        ("d/l", "-> ../gone"),
        ("edited", "the user's"),
        ("intertie-010101010101/edited", "one"),
        ("intertie-020202020202/edited", "two"),
        ("intertie-020202020202/new", "two"),
        ("intertie-020202020202/same", "two"),
        ("new", "one"),
        ("same", "one"),
    ];
    assert_eq!(tree(folder), expected.map(|(name, text)| (name.into(), text.into())).into());
}

#[test]
fn an_archive_that_is_cut_short_leaves_the_old_file() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a"), "old").unwrap();
    let archive = file("a", &"x".repeat(2000));
    let error = deliver_into(folder.path(), &sent(folder.path(), &["a"]), 1, &archive[..1000]).err().unwrap();
    assert!(format!("{error:#}").contains("ends within"), "{error:#}");
    assert_eq!(tree(folder.path()), [("a".into(), "old".into())].into());
}
