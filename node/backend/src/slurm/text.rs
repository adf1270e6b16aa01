//! The forms in which Slurm's commands print their answers.

use anyhow::{Context, Result};
use intertie_protocol::{Amount, Size, Span, Time};

use crate::{Tools, User};

/// The digits that it begins with.
pub(super) fn number(text: &str) -> Option<u64> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

pub(super) fn time(text: &str) -> Option<Time> {
    text.parse().ok().map(|seconds| Time(0) + Span::seconds(seconds))
}

/// The `Key=value` words of one line of `scontrol --oneliner`. Free text, such as a node's `Reason`, comes last there.
pub(super) struct Fields<'a>(pub(super) Vec<(&'a str, &'a str)>);

impl<'a> Fields<'a> {
    pub(super) fn of(line: &'a str) -> Self {
        Self(line.split(' ').filter_map(|word| word.split_once('=')).collect())
    }

    pub(super) fn get(&self, key: &str) -> Option<&'a str> {
        self.0
            .iter()
            .find(|(name, _)| *name == key)
            .map(|(_, value)| *value)
            .filter(|value| *value != "(null)")
    }

    pub(super) fn number(&self, key: &str) -> Option<u64> {
        number(self.get(key)?)
    }
}

/// One generic resource in a list such as `gpu:a100:4(S:0-1),shard:8`.
pub(super) struct Gres {
    pub(super) name: String,
    pub(super) kind: Option<String>,
    pub(super) count: u64,
    /// What stands in its last parentheses.
    pub(super) detail: String,
}

impl Gres {
    pub(super) fn list(text: &str) -> Vec<Self> {
        let mut depth = 0u32;
        let text = text.replace(":(null)", "");
        let items = text.split(|c| {
            depth = if c == ')' { depth.saturating_sub(1) } else { depth + u32::from(c == '(') };
            c == ',' && depth == 0
        });
        let one = |item: &str| {
            let (bare, detail) = item.split_once('(').unwrap_or((item, ""));
            let mut fields =
                bare.split([':', '/', '=']).filter(|field| !["gres", "no_consume"].contains(field));
            let (name, rest): (_, Vec<_>) = (fields.next()?.into(), fields.collect());
            let count = rest.last().and_then(|count| count.parse().ok());
            let kind = rest
                .first()
                .filter(|_| rest.len() > usize::from(count.is_some()))
                .map(|kind| kind.to_string());
            Some(Self { name, kind, count: count.unwrap_or(1), detail: detail.trim_end_matches(')').into() })
        };
        items.filter_map(one).collect()
    }

    pub(super) fn count_gpus(text: &str) -> u64 {
        Self::list(text)
            .iter()
            .filter(|one| one.name == "gpu")
            .fold(0, |sum, one| sum.saturating_add(one.count))
    }
}

/// One entry in a list of trackable resources, such as `cpu=4,mem=8G,node=1,gres/gpu=2`.
pub(super) fn resource<'a>(list: &'a str, name: &str) -> Option<&'a str> {
    list.split(',').find_map(|item| item.strip_prefix(name)?.strip_prefix('='))
}

/// The value of such an entry. That of memory is in bytes.
pub(super) fn quantity(name: &str, text: &str) -> Option<u64> {
    if name == "mem" { text.parse::<Size>().ok().map(|size| size.0) } else { number(text) }
}

pub(super) fn resources(list: &str) -> Amount {
    let of = |name| resource(list, name).and_then(|text| quantity(name, text)).unwrap_or(0);
    Amount { cpus: of("cpu"), memory: of("mem"), gpus: of("gres/gpu") }
}

/// Runs `squeue` or `sinfo` for these fields. A job's name can hold any text, so each field is ended by a mark that nobody
/// knows beforehand.
pub(super) fn table<const N: usize>(
    tools: &Tools,
    user: Option<&User>,
    command: &[&str],
    fields: [&str; N],
) -> Result<Vec<[String; N]>> {
    let mark = format!("|{}|", hex::encode(intertie_host::random::<8>()));
    let format = fields.map(|field| format!("{field}:{mark}")).join(",");
    let text =
        tools.run(user, &[command, &["--local", "--all", "--noheader", "--Format", &format]].concat(), "")?;
    let cells: Vec<_> = text.split(&mark).map(|cell| cell.trim().to_owned()).collect();
    let (rows, rest) = cells.as_chunks();
    (rest == [""])
        .then(|| rows.to_vec())
        .with_context(|| format!("{} printed something unexpected", command[0]))
}
