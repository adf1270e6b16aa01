//! The lending settings that `advise` tries.

use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Lending {
    pub(super) name: &'static str,
    #[serde(rename = "lines", serialize_with = "as_lines")]
    pub(super) terms: Terms,
    pub(super) meaning: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Terms {
    NoGuests,
    Opportunistic,
    /// `keep` and `lend` in percent, and `recall` in hours.
    Shares(u8, u8, u8),
}

impl Terms {
    /// The keys of a pool that any of the settings may set.
    pub(super) const KEYS: &str = "guests, opportunistic, keep, lend or recall";

    /// The lines to write under `[[pool]]` in `site.toml`. The replay reads these same lines.
    pub(super) fn lines(self) -> Vec<String> {
        let text = match self {
            Self::NoGuests => "guests = false".into(),
            Self::Opportunistic => "opportunistic = true\nkeep = \"0%\"\nlend = \"100%\"".into(),
            Self::Shares(keep, lend, recall) => {
                format!("keep = \"{keep}%\"\nlend = \"{lend}%\"\nrecall = \"{recall}h\"")
            }
        };
        text.lines().map(str::to_owned).collect()
    }

    /// Whether these terms admit every guest that the other terms would keep to its end.
    pub(super) fn include(self, other: Self) -> bool {
        match (self, other) {
            (Self::Shares(keep, lend, recall), Self::Shares(its_keep, its_lend, its_recall)) => {
                keep <= its_keep && lend >= its_lend && recall >= its_recall
            }
            _ => self == other,
        }
    }
}

fn as_lines<S: serde::Serializer>(terms: &Terms, to: S) -> Result<S::Ok, S::Error> {
    terms.lines().serialize(to)
}

/// The first lends nothing. Of settings that lend the same and cost the same, the earlier one is recommended.
pub(super) const SETTINGS: &[Lending] = &[
    Lending { name: "no guests", terms: Terms::NoGuests, meaning: "Partners' jobs never run at your site." },
    Lending {
        name: "only idle nodes",
        terms: Terms::Opportunistic,
        meaning: "Guests are evicted when your own jobs need their nodes. Only jobs with --rerun come, and the replay gives it to all.",
    },
    Lending {
        name: "a quarter, briefly",
        terms: Terms::Shares(75, 0, 1),
        meaning: "Guests hold at most a quarter of the pool, and none may ask for more than an hour.",
    },
    Lending {
        name: "a quarter",
        terms: Terms::Shares(75, 25, 4),
        meaning: "Guests hold at most a quarter of the pool.",
    },
    Lending {
        name: "all, briefly",
        terms: Terms::Shares(0, 0, 1),
        meaning: "Guests may use all that is idle, and none may ask for more than an hour.",
    },
    Lending {
        name: "a half",
        terms: Terms::Shares(50, 25, 4),
        meaning: "Guests hold at most half of the pool, and those that ask for more than four hours at most a quarter.",
    },
    Lending {
        name: "all, a quarter for long",
        terms: Terms::Shares(0, 25, 4),
        meaning: "Guests may use all that is idle, and those that ask for more than four hours hold at most a quarter.",
    },
    Lending {
        name: "the default",
        terms: Terms::Shares(0, 50, 4),
        meaning: "Guests may use all that is idle, and those that ask for more than four hours hold at most half.",
    },
    Lending {
        name: "all",
        terms: Terms::Shares(0, 100, 4),
        meaning: "Guests may use all that is idle, however long they ask for.",
    },
];
