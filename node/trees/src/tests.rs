use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use intertie_host::disk::Whose;
use intertie_protocol::{Blob, Hash, Piece, SiteId, TreeRecord};
use tempfile::TempDir;
use walkdir::WalkDir;

use crate::manifest::write_record;
use crate::{
    Arrival, Cache, Draft, MANIFEST, Memo, Owner, ROOT, Shelf, Wanted, Writer, describe, send_chunks,
};

struct Rig {
    folder: PathBuf,
    cache: Cache,
    dir: TempDir,
}

fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(|| rng.u8(..)).take(bytes).collect()
}

fn offer(shelf: &Shelf, manifest: &[u8]) -> io::Result<Arrival> {
    let mut stream = Vec::new();
    Writer::new(&mut stream, true)?.blocks(manifest)?;
    shelf.receive(&mut &stream[..], (u64::MAX, Whose::Home), |_| Ok(()))
}

/// Each entry with what a job could tell of it.
fn contents(root: &Path) -> Vec<String> {
    let describe = |entry: walkdir::DirEntry| {
        let about = entry.metadata().unwrap();
        let file = about.is_file().then(|| {
            (Hash::of(&fs::read(entry.path()).unwrap()), about.modified().unwrap(), about.mode() & 0o100)
        });
        format!("{:?} {file:?} {:?}", entry.path().strip_prefix(root), entry.path().read_link().ok())
    };
    WalkDir::new(root).sort_by_file_name().into_iter().flatten().map(describe).collect()
}

impl Rig {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let folder = dir.path().join("folder");
        fs::create_dir_all(folder.join("a/empty")).unwrap();
        fs::write(folder.join("a/large"), noise(1, 3 << 20)).unwrap();
        fs::write(folder.join("a.txt"), "text\n".repeat(100_000)).unwrap();
        fs::write(folder.join(".nothing"), "").unwrap();
        fs::set_permissions(folder.join("a.txt"), fs::Permissions::from_mode(0o700)).unwrap();
        symlink("/nowhere/../at all", folder.join("link")).unwrap();
        Self { folder, cache: Cache::open(dir.path().join("cache")).unwrap(), dir }
    }

    fn shelf(&self, user: &str) -> Shelf {
        self.cache.shelf(Owner { sender: SiteId([1; 32]), home: SiteId([1; 32]), user: user.into() })
    }

    /// Offers the folder. Unless the shelf has it, this gives the draft and the stream of the chunks that it wants.
    fn begin(&self, shelf: &Shelf) -> Result<(Draft, Vec<u8>), Blob> {
        let described = describe(&self.folder, None, |_, _| Ok(true)).unwrap();
        let draft = match offer(shelf, &fs::read(&described.manifest).unwrap()).unwrap() {
            Arrival::Held(tree) => return Err(tree),
            Arrival::Partial(draft) => *draft,
        };
        let (source, mut stream) =
            ((described.manifest.path(), |path: &Path| self.folder.join(path)), Vec::new());
        send_chunks(source, draft.wanted(), &mut Writer::new(&mut stream, true).unwrap(), drop)
            .unwrap()
            .unwrap();
        Ok((draft, stream))
    }

    /// Gives the folder of the tree that has arrived, and the bytes of the chunks that were sent.
    fn send(&self, shelf: &Shelf) -> (PathBuf, usize) {
        let (tree, sent) = match self.begin(shelf) {
            Ok((draft, stream)) => (draft.fill(&mut &stream[..]).unwrap().unwrap(), stream.len()),
            Err(tree) => (tree, 0),
        };
        assert_eq!(contents(&shelf.tree(tree.hash).join(ROOT)), contents(&self.folder));
        (shelf.tree(tree.hash), sent)
    }
}

#[test]
fn only_what_its_owner_lacks_is_sent_and_files_that_are_alike_are_stored_once() {
    let rig = Rig::new();
    let (first, sent) = rig.send(&rig.shelf("ada"));
    assert!((3 << 20..(3 << 20) + 10_000).contains(&sent), "text is compressed, and noise is not: {sent}");
    assert_eq!(rig.send(&rig.shelf("ada")), (first.clone(), 0));
    assert_eq!(rig.send(&rig.shelf("bob")).1, sent);

    let mut large = noise(1, 3 << 20);
    large.splice(1 << 20..1 << 20, *b"an insertion");
    fs::remove_file(rig.folder.join("a/large")).unwrap();
    fs::write(rig.folder.join("renamed"), large).unwrap();
    let (second, sent) = rig.send(&rig.shelf("ada"));
    assert!((1..300_000).contains(&sent), "{sent}");
    let inode = |tree: &Path| tree.join("root/a.txt").metadata().unwrap().ino();
    assert_eq!(inode(&first), inode(&second));
}

#[test]
fn a_file_with_many_names_travels_and_is_stored_once() {
    let rig = Rig::new();
    (0..20).for_each(|number| {
        fs::hard_link(rig.folder.join("a/large"), rig.folder.join(number.to_string())).unwrap()
    });
    let ((tree, sent), copy) = (rig.send(&rig.shelf("ada")), rig.dir.path().join("copy"));
    crate::copy_twin(&tree.join(ROOT), &copy, None).unwrap();
    assert_eq!([tree.join(ROOT), copy].map(|root| root.join("7").metadata().unwrap().nlink()), [21, 21]);
    assert!(sent < 4 << 20 && rig.cache.list()[0].tree.size < 4 << 20);
}

#[test]
fn a_sparse_file_stays_sparse() {
    let rig = Rig::new();
    let file = File::create(rig.folder.join("sparse")).unwrap();
    file.write_all_at(b"middle", 20 << 20).unwrap();
    file.set_len(50 << 20).unwrap();
    let (tree, _) = rig.send(&rig.shelf("ada"));
    let copy = rig.dir.path().join("copy");
    crate::copy_twin(&tree.join(ROOT), &copy, None).unwrap();
    assert_eq!(contents(&copy), contents(&rig.folder));
    assert!(
        [tree.join(ROOT), copy].iter().all(|root| root.join("sparse").metadata().unwrap().blocks() < 100)
    );
    assert!(rig.cache.list()[0].tree.size < 4 << 20);
}

#[test]
fn a_broken_transfer_keeps_its_finished_chunks_and_no_torn_one() {
    let (rig, length) = (Rig::new(), 2 << 20);
    let shelf = rig.shelf("ada");
    let (draft, stream) = rig.begin(&shelf).ok().unwrap();
    assert_eq!(draft.fill(&mut &stream[..length]).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    let held = &rig.cache.list()[0];
    assert!(held.is_draft && shelf.renew(held.tree.hash).is_none());
    let partial = shelf.tree(held.tree.hash).with_extension("part").join("root/a/large");
    File::options().write(true).open(partial).unwrap().write_all_at(b"torn", 100).unwrap();
    let rest = rig.send(&shelf).1;
    assert!(rest > stream.len() - length && rest < stream.len() - length + 600_000, "{rest}");
}

#[test]
fn damage_in_the_cache_is_neither_sent_nor_copied() {
    let rig = Rig::new();
    let shelf = rig.shelf("ada");
    let (tree, _) = rig.send(&shelf);
    let damage = |tree: &Path| {
        let file = File::options().write(true).open(tree.join("root/a/large")).unwrap();
        let time = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(b"rot", 100).and_then(|()| file.set_modified(time)).unwrap();
    };
    damage(&tree);
    let (source, all) =
        ((&*tree.join(MANIFEST), |path: &Path| tree.join(ROOT).join(path)), Wanted(vec![0xff; 100]));
    let changed =
        send_chunks(source, &all, &mut Writer::new(io::sink(), false).unwrap(), drop).unwrap().unwrap_err();
    shelf.condemn(rig.cache.list()[0].tree.hash, &changed).unwrap();
    assert!((1..300_000).contains(&rig.send(&shelf).1));

    damage(&tree);
    File::options()
        .write(true)
        .open(rig.folder.join("a/large"))
        .unwrap()
        .set_modified(SystemTime::now())
        .unwrap();
    assert!((1..300_000).contains(&rig.send(&shelf).1));
}

#[test]
fn a_file_is_read_again_only_when_its_stamp_has_changed() {
    let rig = Rig::new();
    let memo = Memo::of(&rig.dir.path().join("memos"), &rig.folder);
    let read_so_far = || {
        let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    let look = || {
        let before = read_so_far();
        let described = describe(&rig.folder, Some(&memo), |_, _| Ok(true)).unwrap();
        (read_so_far() - before, fs::read(described.manifest).unwrap())
    };
    std::thread::sleep(Duration::from_millis(2100));
    let ((first, manifest), (second, again)) = (look(), look());
    assert!(first > 3 << 20 && second < 100_000 && manifest == again, "{first} {second}");
    // The size and the time of the last write stay the same.
    let file = File::options().write(true).open(rig.folder.join("a/large")).unwrap();
    let time = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"new", 0).and_then(|()| file.set_modified(time)).unwrap();
    assert_ne!(look().1, manifest);
}

#[test]
fn eviction_spares_what_arrives_and_what_has_just_been_used() {
    let rig = Rig::new();
    let shelf = rig.shelf("ada");
    let (draft, stream) = rig.begin(&shelf).ok().unwrap();
    assert!(!rig.cache.evict(&rig.cache.list()[0]).unwrap());
    let tree = draft.fill(&mut &stream[..]).unwrap().unwrap();
    let listed = rig.cache.list();
    shelf.renew(tree.hash).unwrap();
    assert!(!rig.cache.evict(&listed[0]).unwrap());
    assert!(rig.cache.evict(&rig.cache.list()[0]).unwrap());
    assert_eq!(WalkDir::new(rig.cache.path()).into_iter().count(), 2);
}

#[test]
fn a_hostile_manifest_or_chunk_writes_nothing_outside_its_tree() {
    let rig = Rig::new();
    let folder = |depth, name: &str| TreeRecord::Folder { depth, name: name.into(), mode: 0o755 };
    let file =
        |depth, name: &str| TreeRecord::File { depth, name: name.into(), mode: 0o644, modified: (0, 0) };
    let link = TreeRecord::Link { depth: 0, name: "a".into(), target: rig.folder.to_str().unwrap().into() };
    let offered = |records: &[TreeRecord]| {
        let mut manifest = Vec::new();
        records.iter().for_each(|record| write_record(&mut manifest, record).unwrap());
        offer(&rig.shelf("eve"), &manifest)
    };
    let chunk = |size| TreeRecord::Piece(Piece::Chunk(Hash::of(b"abc"), size));
    let hard_link = |of: &str| TreeRecord::HardLink { depth: 0, name: "b".into(), of: of.into() };
    let hostile = [
        vec![file(0, "../x")],
        vec![folder(0, ".."), file(1, "x")],
        vec![file(0, "")],
        vec![file(1, "x")],
        vec![link.clone(), file(1, "x")],
        vec![link.clone(), folder(0, "a"), file(1, "x")],
        vec![link.clone(), file(0, "a")],
        vec![hard_link("../x")],
        vec![folder(0, "a"), chunk(3)],
        vec![TreeRecord::File { depth: 0, name: "a".into(), mode: 0o4755, modified: (0, 0) }],
        vec![file(0, "a"), chunk(u32::MAX)],
        vec![file(0, "a"), TreeRecord::Piece(Piece::Hole(u64::MAX)), chunk(3)],
        (0..200).map(|depth| folder(depth, "a")).collect(),
    ];
    for records in hostile {
        assert_eq!(
            offered(&records).err().map(|error| error.kind()),
            Some(ErrorKind::InvalidData),
            "{records:?}"
        );
    }
    assert!(rig.cache.list().is_empty());

    for of in ["a/a.txt", "a", "", "b"] {
        let Ok(Arrival::Partial(draft)) = offered(&[link.clone(), hard_link(of)]) else {
            panic!("its form is sound")
        };
        assert_eq!(draft.fill(&mut &[0xff; 8][..]).unwrap_err().kind(), ErrorKind::InvalidData, "{of}");
    }
    for bytes in [&b"abd"[..], &vec![0; 5 << 20]] {
        let Ok(Arrival::Partial(draft)) = offered(&[file(0, "a"), chunk(3)]) else { panic!("it is sound") };
        let mut stream = Vec::new();
        Writer::new(&mut stream, true).unwrap().chunk(0, bytes, true).unwrap();
        assert_eq!(draft.fill(&mut &stream[..]).unwrap_err().kind(), ErrorKind::InvalidData);
    }
}

#[test]
fn a_single_file_takes_its_chunks_from_a_tree_from_another_file_and_from_its_own_beginning() {
    let rig = Rig::new();
    let ((tree, _), [source, first]) =
        (rig.send(&rig.shelf("ada")), ["source", "first"].map(|name| rig.dir.path().join(name)));
    let content = [vec![7; 512], noise(1, 3 << 20), vec![0; 2 << 20], noise(9, 1 << 20)].concat();
    fs::write(&source, &content).unwrap();
    let (source, mut list) = (File::open(source).unwrap(), Vec::new());
    let inner = 512..512 + (3 << 20);
    let offered =
        crate::Pieces::offer(&source, &[inner], &mut Writer::new(&mut list, true).unwrap()).unwrap();
    let read = |length| crate::Pieces::read(&mut &list[..], length as u64);
    assert!(read(content.len() - 1).is_err() && read(content.len() + 1).is_err());
    let pieces = read(content.len()).unwrap();
    let fetch = |name: &str, trees: &[PathBuf], singles: &[(PathBuf, crate::Pieces)]| {
        let (path, mut chunks) = (rig.dir.path().join(name), Vec::new());
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path).unwrap();
        let (wanted, _) = pieces.gather(&file, trees, singles).unwrap();
        offered.send(&source, &wanted, &mut Writer::new(&mut chunks, true).unwrap()).unwrap();
        pieces.fill(&file, &wanted, &mut &chunks[..]).unwrap();
        assert!(fs::read(path).unwrap() == content);
        chunks.len() >> 20
    };
    fs::write(rig.dir.path().join("begun"), &content[..5 << 19]).unwrap();
    let sent = [
        fetch("first", &[], &[]),
        fetch("begun", &[], &[]),
        fetch("third", &[tree], &[]),
        fetch("fourth", &[], &[(first, pieces.clone())]),
    ];
    assert_eq!(sent, [4, 1, 1, 0]);
}
