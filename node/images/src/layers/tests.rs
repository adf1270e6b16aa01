use std::process::Command;

use anyhow::Result;
use tar::{EntryType, Header};

use super::Merged;

/// Each entry is written as `folder/`, `file=content`, `link->target`, `name=>other` or `device!`.
fn layer(entries: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for entry in entries.split_whitespace() {
        let kinds = [
            ("->", EntryType::Symlink),
            ("=>", EntryType::Link),
            ("=", EntryType::Regular),
            ("!", EntryType::Char),
        ];
        let found = kinds.into_iter().find_map(|(mark, kind)| Some((entry.split_once(mark)?, kind)));
        let ((name, rest), kind) = found.unwrap_or(((entry, ""), EntryType::Directory));
        let (mut header, content) = (Header::new_gnu(), if kind.is_file() { rest } else { "" });
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o4644);
        header.set_size(content.len() as u64);
        header.set_link_name_literal(if kind.is_file() { "" } else { rest }).unwrap();
        header.set_cksum();
        archive.append(&header, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

/// Gives all that is in the scratch folder afterwards, in the same notation.
fn merge(layers: &[&str], most: u64) -> Result<String> {
    let scratch = tempfile::tempdir()?;
    let mut merged = Merged::new(scratch.path(), most);
    layers.iter().try_for_each(|entries| merged.apply(&layer(entries)[..]))?;
    let root = merged.write_out()?;
    assert_eq!(scratch.path().read_dir()?.count(), 1);
    let list = r"find . -mindepth 1 -type d -printf '%P/\n' -o -type l -printf '%P->%l\n' -o -type f ! -perm /6000 -printf '%P=' -exec cat {} \; -printf '\n' -o -print | LC_ALL=C sort | xargs";
    Ok(String::from_utf8(Command::new("sh").args(["-c", list]).current_dir(root).output()?.stdout)?
        .trim()
        .into())
}

#[test]
fn later_layers_replace_and_remove_what_earlier_ones_have() {
    let cases: [(&[&str], &str); 7] = [
        (&["./ a/x=1 a/y=2 b/z=3", "a/.wh.x= .wh.b="], "a/ a/y=2"),
        (
            &["a/old=1 a/sub/old=2", "a/sub/new=3 a/.wh..wh..opq= a/later=4"],
            "a/ a/later=4 a/sub/ a/sub/new=3",
        ),
        (&["a=1", "a=2 .wh.a="], "a=2"),
        (&["a/x=1 b=2 c->a", "a=3 b/ c/"], "a=3 b/ c/"),
        (&["usr/lib/ lib->usr/lib", "lib/x=1"], "lib->usr/lib usr/ usr/lib/ usr/lib/x=1"),
        (&["a=1 b=>a", "a=2 c=>/b"], "a=2 b=1 c=1"),
        (&["null=1", "null! /absolute=2"], "absolute=2"),
    ];
    for (layers, wanted) in cases {
        assert_eq!(merge(layers, u64::MAX).unwrap(), wanted, "{layers:?}");
    }
}

#[test]
fn no_path_link_or_size_gets_out() {
    let outside = tempfile::tempdir().unwrap();
    let path = outside.path().to_str().unwrap();
    std::fs::write(outside.path().join("secret"), "kept").unwrap();
    let through =
        merge(&[&format!("out->{path} up->../../.."), "out/x=1 out/.wh.secret= up/y=2"], u64::MAX).unwrap();
    assert!(through.contains(&format!(" {}/x=1", &path[1..])) && through.ends_with(" y=2"), "{through}");
    let refused = [
        ("../x=1".into(), "leads out"),
        (format!("x=>{path}/secret"), "no file of the image"),
        (format!("out->{path} x=>out/secret"), "no file of the image"),
        ("a->b b->a a/x=1".into(), "40 links"),
        ("a=1 a/x=2".into(), "beneath a file"),
        ("a/.wh...=".into(), "without a name"),
        (format!("a={}", "x".repeat(20_000)), "unpack to more than 8K"),
    ];
    for (entries, cause) in refused {
        let error = format!("{:#}", merge(&[&entries], 8192).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(outside.path().read_dir().unwrap().count(), 1);
}
