//! The stand-in for `scontrol`. It converts lists of hosts, which is what job scripts need it for.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use intertie_slurm_syntax::hostlist;

const SERVED: &str = "this job cannot reach Slurm, so its scontrol serves only `show hostnames [LIST]`, \
    `show hostlist LIST` and `show hostlistsorted LIST`";

pub(crate) fn main(arguments: Vec<OsString>) -> ExitCode {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    match answer(&words) {
        Ok(text) => {
            // A reader such as `head -1` may end before it has all the names.
            let _ = io::stdout().write_all(text.as_bytes());
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("scontrol: error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn answer(words: &[String]) -> Result<String> {
    let is_layout = |word: &&String| ["-o", "--oneliner", "-Q", "--quiet"].contains(&word.as_str());
    let words: Vec<_> = words.iter().filter(|word| !is_layout(word)).map(String::as_str).collect();
    let (what, list) = match words[..] {
        [show, what, ref list @ ..] if show.eq_ignore_ascii_case("show") && list.len() <= 1 => {
            (what.to_ascii_lowercase(), list.first().copied())
        }
        _ => bail!(SERVED),
    };
    match what.as_str() {
        "hostname" | "hostnames" => {
            let own = env::var("SLURM_JOB_NODELIST").or_else(|_| env::var("SLURM_NODELIST")).ok();
            let list =
                list.or(own.as_deref()).context("no hosts were given, and SLURM_JOB_NODELIST is not set")?;
            Ok(hosts(list)?.join("\n") + "\n")
        }
        "hostlist" | "hostlistsorted" => {
            let mut hosts = hosts(list.with_context(|| format!("`show {what}` needs a list of hosts"))?)?;
            if what == "hostlistsorted" {
                hosts.sort_by_cached_key(|host| {
                    let (stem, number) = split(host);
                    (stem.to_owned(), number.len(), number.to_owned())
                });
            }
            Ok(compress(&hosts) + "\n")
        }
        _ => bail!(SERVED),
    }
}

/// A list that starts with a slash is the path of a file that holds the list.
fn hosts(list: &str) -> Result<Vec<String>> {
    let text = match list.starts_with('/') {
        true => fs::read_to_string(list).with_context(|| format!("cannot read {list}"))?,
        false => list.to_owned(),
    };
    let hosts = hostlist::expand(&text).map_err(anyhow::Error::msg)?;
    ensure!(!hosts.is_empty(), "the list of hosts is empty");
    Ok(hosts)
}

/// Neighbours with the same stem share one pair of brackets, as in `a[1-2,5]`.
fn compress(hosts: &[String]) -> String {
    let are_alike = |one: &String, next: &String| {
        let (one, next) = (split(one), split(next));
        one.0 == next.0 && !one.1.is_empty() && !next.1.is_empty()
    };
    let group = |hosts: &[String]| match hosts {
        [host] => host.clone(),
        _ => {
            let numbers: Vec<_> = hosts.iter().map(|host| split(host).1.to_owned()).collect();
            format!("{}[{}]", split(&hosts[0]).0, hostlist::compress(&numbers).replace(['[', ']'], ""))
        }
    };
    hosts.chunk_by(are_alike).map(group).collect::<Vec<_>>().join(",")
}

/// Splits a name before the number at its end.
fn split(host: &str) -> (&str, &str) {
    host.split_at(host.trim_end_matches(|c: char| c.is_ascii_digit()).len())
}
