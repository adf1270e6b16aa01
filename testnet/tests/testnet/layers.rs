//! The top-level modules of a crate import each other one way only, as Cargo demands of the crates themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::manual::source;

/// For each top-level module, the others that it names.
type Imports = BTreeMap<String, BTreeSet<String>>;

/// As much of Rust as paths need. `proc-macro2` would do, but as a dependency of tests it makes Cargo build every macro,
/// and all that uses one, once for the tests and once for the programs.
#[derive(PartialEq)]
enum Token {
    Word(String),
    Mark(char),
    /// What stands between two braces.
    Block(Vec<Token>),
}

/// Returns the length of the comment, string or character that the text begins with, if it does.
fn opaque_length(text: &str) -> Option<usize> {
    let through = |from: usize, end: &str| Some(from + text[from..].find(end)? + end.len());
    let raw = text.strip_prefix("r").or(text.strip_prefix("br")).unwrap_or_default();
    let after_hashes = raw.trim_start_matches('#');
    match text.as_bytes() {
        [b'/', b'/', ..] => through(2, "\n").or(Some(text.len())),
        [b'/', b'*', ..] => through(2, "*/"),
        [b'\'', b'\\', ..] => through(3, "'"),
        // A lifetime has no closing quote.
        [b'\'', ..] => text.char_indices().nth(2).filter(|(_, end)| *end == '\'').map(|(at, _)| at + 1),
        [b'"', rest @ ..] => {
            let mut at = 0;
            while rest[at] != b'"' {
                at += if rest[at] == b'\\' { 2 } else { 1 };
            }
            Some(at + 2)
        }
        _ if after_hashes.starts_with('"') => {
            let hashes = &raw[..raw.len() - after_hashes.len()];
            through(text.len() - after_hashes.len() + 1, &format!("\"{hashes}"))
        }
        _ => None,
    }
}

fn read_tokens(file: &Path) -> Vec<Token> {
    let source = fs::read_to_string(file).unwrap();
    let (mut text, mut tokens, mut outer) = (source.trim_start(), Vec::new(), Vec::new());
    while let Some(first) = text.chars().next() {
        let word = text.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
        let opaque = opaque_length(text);
        match first {
            _ if opaque.is_some() => {}
            _ if !word.is_empty() => tokens.push(Token::Word(word.into())),
            '{' => outer.push(std::mem::take(&mut tokens)),
            '}' => {
                let block = std::mem::replace(&mut tokens, outer.pop().unwrap());
                tokens.push(Token::Block(block));
            }
            mark => tokens.push(Token::Mark(mark)),
        }
        text = text[opaque.unwrap_or(word.len().max(first.len_utf8()))..].trim_start();
    }
    assert!(outer.is_empty(), "the braces of {} were misread", file.display());
    tokens
}

fn is_word(token: &Token, word: &str) -> bool {
    matches!(token, Token::Word(own) if own == word)
}

fn is_mark(token: &Token, mark: char) -> bool {
    *token == Token::Mark(mark)
}

/// Reads the path at the start of these tokens. Braces make several paths, and each comes with the name it is given.
fn read_paths(tokens: &[Token]) -> Vec<(Vec<String>, String)> {
    match tokens {
        [Token::Block(list), ..] => list.split(|token| is_mark(token, ',')).flat_map(read_paths).collect(),
        [Token::Word(first), one, two, rest @ ..] if is_mark(one, ':') && is_mark(two, ':') => {
            let mut paths = read_paths(rest);
            if paths.is_empty() {
                paths.push((vec![], first.clone()));
            }
            for (path, _) in &mut paths {
                path.insert(0, first.clone());
            }
            paths
        }
        [Token::Word(last), word, Token::Word(name), ..] if is_word(word, "as") => {
            vec![(vec![last.clone()], name.clone())]
        }
        [Token::Word(last), ..] => vec![(vec![last.clone()], last.clone())],
        _ => vec![],
    }
}

/// Collects the names that code takes from its crate's root. `depth` counts the modules that the code lies within.
fn names_from_root(tokens: &[Token], depth: usize, names: &mut BTreeSet<String>) {
    for (index, token) in tokens.iter().enumerate() {
        let before = &tokens[..index];
        let continues = matches!(before, [.., word, one, two]
            if is_word(word, "super") && is_mark(one, ':') && is_mark(two, ':'));
        if let Token::Block(block) = token {
            let is_module = matches!(before, [.., word, _] if is_word(word, "mod"));
            names_from_root(block, depth + usize::from(is_module), names);
        } else if is_word(token, "crate") || is_word(token, "super") && !continues {
            for (path, _) in read_paths(&tokens[index..]) {
                let steps_up = path.iter().take_while(|step| *step == "super").count();
                if steps_up == 0 || steps_up == depth {
                    names.extend(path.get(steps_up.max(1)).cloned());
                }
            }
        }
    }
}

/// Maps each name that the root imports to the module that it comes from, so that a re-export hides no import.
fn reexports(root: &[Token]) -> BTreeMap<String, String> {
    let starts = (0..root.len()).filter(|index| is_word(&root[*index], "use"));
    let origin = |(path, name): (Vec<String>, String)| {
        Some((name, path.into_iter().find(|step| step != "self" && step != "crate")?))
    };
    starts.flat_map(|index| read_paths(&root[index + 1..])).filter_map(origin).collect()
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { rust_files(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// What the root defines by itself belongs to no module. Every module may use it, as a child uses its parent's items.
fn imports_in(src: &Path) -> Imports {
    let (mut imports, mut origins) = (Imports::new(), BTreeMap::new());
    for file in rust_files(src) {
        let relative = file.strip_prefix(src).unwrap().with_extension("");
        let steps = relative.iter().map(|step| step.to_str().unwrap());
        match steps.filter(|step| *step != "mod").collect::<Vec<_>>()[..] {
            ["lib" | "main"] => origins.extend(reexports(&read_tokens(&file))),
            ref steps => {
                names_from_root(&read_tokens(&file), steps.len(), imports.entry(steps[0].into()).or_default())
            }
        }
    }
    let modules: BTreeSet<_> = imports.keys().cloned().collect();
    for (module, names) in &mut imports {
        let named =
            names.iter().filter_map(|name| modules.get(name).or_else(|| modules.get(origins.get(name)?)));
        *names = named.filter(|other| *other != module).cloned().collect();
    }
    imports
}

/// Returns the shortest cycle through each module that is in one, such as `a -> b -> a`.
fn cycles(imports: &Imports) -> Vec<String> {
    let through = |start: &String| {
        let (mut paths, mut seen) =
            (std::collections::VecDeque::from([vec![start.as_str()]]), BTreeSet::new());
        while let Some(path) = paths.pop_front() {
            for next in imports[path[path.len() - 1]].iter().filter(|next| seen.insert(*next)) {
                let longer = [&path[..], &[next.as_str()]].concat();
                if next == start {
                    return Some(longer.join(" -> "));
                }
                paths.push_back(longer);
            }
        }
        None
    };
    imports.keys().filter_map(through).collect()
}

fn manifest(folder: &Path) -> toml::Table {
    fs::read_to_string(folder.join("Cargo.toml")).unwrap().parse().unwrap()
}

#[test]
fn no_crate_has_an_import_cycle_between_its_top_level_modules() {
    let (workspace, mut found) = (manifest(source()), Vec::new());
    for member in workspace["workspace"]["members"].as_array().unwrap() {
        let folder = source().join(member.as_str().unwrap());
        let name = manifest(&folder)["package"]["name"].as_str().unwrap().to_owned();
        let own = cycles(&imports_in(&folder.join("src")));
        found.extend(own.into_iter().map(|cycle| format!("{name}: {cycle}")));
    }
    assert!(found.is_empty(), "these modules import each other:\n{}", found.join("\n"));
}

#[test]
fn a_cycle_is_found_however_its_import_is_written() {
    let cycles_with = |file: &str, text: &str| {
        let src = tempfile::tempdir().unwrap();
        fs::create_dir(src.path().join("b")).unwrap();
        let root = "mod a; mod b; pub use self::a::{Thing, Other as Renamed}; struct Own;";
        for (file, text) in [("lib.rs", root), ("a.rs", "use crate::b::Item;"), ("b.rs", ""), (file, text)] {
            fs::write(src.path().join(file), text).unwrap();
        }
        cycles(&imports_in(src.path()))
    };
    for (file, text) in [
        ("b.rs", "use crate::a::Thing;"),
        ("b.rs", "use super::{Own, a::{self, Thing}};"),
        ("b.rs", "use crate::Renamed;"),
        ("b.rs", "fn f(x: super::Thing) {}"),
        ("b.rs", "fn f() { println!(\"{}\", crate::a::g::<u8>()) }"),
        ("b.rs", "mod inner { use super::super::a; }"),
        ("b.rs", r##"fn f<'a>() { g('"', '\'', '{', "\"}", r#"\"#); crate::a::g() }"##),
        ("b/deep.rs", "use super::super::a;"),
    ] {
        assert_eq!(cycles_with(file, text), ["a -> b -> a", "b -> a -> b"], "{text}");
    }
    for (file, text) in [
        ("b.rs", "/// See [`crate::a`].\npub(crate) const TEXT: &str = \"crate::a\";"),
        ("b.rs", "use crate::Own; mod tests { use super::a; }"),
        ("b/deep.rs", "use super::a;"),
    ] {
        assert!(cycles_with(file, text).is_empty(), "{text}");
    }
}
