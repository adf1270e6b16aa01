//! The parts of the manual that are generated from the code, or checked against it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::PathBuf;

use clap::{Arg, Command};

use crate::config::Config;

fn docs() -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../docs"].iter().collect()
}

/// Lists the manual's pages in a folder and in those beneath it.
fn pages_in(folder: PathBuf) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { pages_in(path) } else { vec![path] });
    files.filter(|file| file.extension().is_some_and(|kind| kind == "md")).collect()
}

fn assert_current(name: &str, text: &str) {
    if std::env::var_os("INTERTIE_TEST_UPDATE").is_some() {
        std::fs::write(docs().join(name), text).unwrap();
    }
    let is_current = std::fs::read_to_string(docs().join(name)).is_ok_and(|kept| kept == text);
    assert!(is_current, "docs/{name} is out of date; run this test with INTERTIE_TEST_UPDATE=1");
}

fn row(argument: &Arg) -> String {
    let listed =
        |label, words: Vec<String>| (!words.is_empty()).then(|| format!("[{label}: {}]", words.join(", ")));
    let takes_value = argument.get_action().takes_values();
    let values = argument.get_possible_values().into_iter().filter(|_| takes_value);
    let defaults = argument.get_default_values().iter().filter(|_| takes_value);
    let words = [
        argument.get_help().map(ToString::to_string),
        listed("values", values.map(|value| value.get_name().into()).collect()),
        listed("default", defaults.map(|value| value.display().to_string()).collect()),
        listed("variable", argument.get_env().iter().map(|name| name.display().to_string()).collect()),
    ];
    let words = words.into_iter().flatten().collect::<Vec<_>>().join(" ");
    format!("| `{argument}` | {} |\n", words.replace('|', "\\|"))
}

fn describe(command: &Command, page: &mut String) {
    let is_top = command.get_name() == "intertie";
    if is_top || !command.has_subcommands() {
        let is_listed = |one: &&Arg| {
            !one.is_hide_set()
                && one.get_id() != "help"
                && one.is_global_set() == is_top
                && (one.get_help().is_some() || !one.is_positional())
        };
        let rows: String = command.get_arguments().filter(is_listed).map(row).collect();
        let names = command.get_positionals().map(|one| format!(" {one}")).collect::<String>();
        write!(
            page,
            "\n## `{}{names}`\n\n{}.\n",
            command.get_bin_name().unwrap_or("intertie"),
            command.get_about().unwrap()
        )
        .unwrap();
        page.extend((!rows.is_empty()).then(|| format!("\n| Argument | Meaning |\n|---|---|\n{rows}")));
        page.extend(command.get_after_help().map(|more| format!("\n{more}\n")));
    }
    let shown = command.get_subcommands().filter(|one| !one.is_hide_set() && one.get_name() != "help");
    shown.for_each(|one| describe(one, page));
}

#[test]
fn the_page_of_commands_is_current() {
    let mut command = crate::cli::definition();
    command.build();
    let mut page = "# Commands\n\nGenerated from the code, as `--help` and the manual pages are. The flags of `intertie` itself go with any command.\n".to_owned();
    describe(&command, &mut page);
    assert_current("reference/commands.md", &page);
}

#[test]
fn the_openapi_document_is_current() {
    assert_current("openapi.json", &crate::api::OPENAPI);
}

/// The parser names the keys that it knows when it is given one that it does not.
fn keys_under(heading: &str) -> Vec<String> {
    let error = toml::from_str::<Config>(&format!("{heading}\nunknown = 1")).unwrap_err();
    let known = error.message().split_once("expected").filter(|(cause, _)| cause.contains("unknown field"));
    known.iter().flat_map(|(_, known)| known.split('`').skip(1).step_by(2)).map(str::to_owned).collect()
}

#[test]
fn every_key_of_the_config_is_in_the_manual() {
    let manual: String = pages_in(docs()).iter().map(|page| std::fs::read_to_string(page).unwrap()).collect();
    let quoted = manual.lines().flat_map(|line| line.split('`').skip(1).step_by(2));
    let quoted: BTreeSet<_> = quoted.filter_map(|code| code.split(" = ").next()).collect();
    let mut missing = Vec::new();
    for section in keys_under("") {
        let keys =
            [format!("[{section}]"), format!("[[{section}]]")].map(|heading| keys_under(&heading)).concat();
        assert!(!keys.is_empty(), "[{section}] has no keys");
        let is_named = |key: &String| {
            quoted.contains(key.as_str()) || quoted.contains(format!("{section}.{key}").as_str())
        };
        missing.extend(keys.into_iter().filter(|key| !is_named(key)).map(|key| format!("{section}.{key}")));
    }
    assert!(missing.is_empty(), "the manual lacks {missing:?}");
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let anchor = |line: &str| {
        let words = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|c| c.is_alphanumeric() || *c == '-').collect::<String>()
    };
    for page in pages_in(docs()).into_iter().chain([docs().join("../README.md")]) {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text
            .split("](")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once(')')?.0))
            .filter(|link| !link.contains(':'))
        {
            let (file, part) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_part = || {
                std::fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == part)
            };
            assert!(target.exists() && (part.is_empty() || has_part()), "{} links to {link}", page.display());
        }
    }
}
