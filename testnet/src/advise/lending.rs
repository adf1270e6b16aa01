//! The lending settings that `advise` tries.

use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Lending {
    pub(super) name: &'static str,
    /// The lines to write under `[[pool]]` in `site.toml`. The replay reads these same lines.
    pub(super) lines: &'static [&'static str],
    pub(super) meaning: &'static str,
}

/// The first lends nothing. Of settings that lend the same and cost the same, the earlier one is recommended.
pub(super) const SETTINGS: &[Lending] = &[
    Lending {
        name: "no guests",
        lines: &["guests = false"],
        meaning: "Partners' jobs never run at your site.",
    },
    Lending {
        name: "only idle nodes",
        lines: &["opportunistic = true", r#"keep = "0%""#, r#"lend = "100%""#],
        meaning: "Guests are evicted when your own jobs need their nodes. Only jobs with --rerun come, and the replay gives it to all.",
    },
    Lending {
        name: "a quarter, briefly",
        lines: &[r#"keep = "75%""#, r#"lend = "0%""#, r#"recall = "1h""#],
        meaning: "Guests hold at most a quarter of the pool, and none may ask for more than an hour.",
    },
    Lending {
        name: "a quarter",
        lines: &[r#"keep = "75%""#, r#"lend = "25%""#, r#"recall = "4h""#],
        meaning: "Guests hold at most a quarter of the pool.",
    },
    Lending {
        name: "all, briefly",
        lines: &[r#"keep = "0%""#, r#"lend = "0%""#, r#"recall = "1h""#],
        meaning: "Guests may use all that is idle, and none may ask for more than an hour.",
    },
    Lending {
        name: "a half",
        lines: &[r#"keep = "50%""#, r#"lend = "25%""#, r#"recall = "4h""#],
        meaning: "Guests hold at most half of the pool, and those that ask for more than four hours at most a quarter.",
    },
    Lending {
        name: "all, a quarter for long",
        lines: &[r#"keep = "0%""#, r#"lend = "25%""#, r#"recall = "4h""#],
        meaning: "Guests may use all that is idle, and those that ask for more than four hours hold at most a quarter.",
    },
    Lending {
        name: "the default",
        lines: &[r#"keep = "0%""#, r#"lend = "50%""#, r#"recall = "4h""#],
        meaning: "Guests may use all that is idle, and those that ask for more than four hours hold at most half.",
    },
    Lending {
        name: "all",
        lines: &[r#"keep = "0%""#, r#"lend = "100%""#, r#"recall = "4h""#],
        meaning: "Guests may use all that is idle, however long they ask for.",
    },
];
