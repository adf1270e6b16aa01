//! Reads which modules a script loads, and says why a line about modules cannot work at any site.

use intertie_api_types::modules::ModulesView;
use intertie_protocol::Modules;
use intertie_runner::wrapper::MODULE_VERBS;

/// So many other versions are named of a module that no site shares.
const MOST_NAMED: usize = 6;

/// What one command of a script does with modules.
pub(super) enum Use<'a> {
    Loads(Vec<&'a str>),
    /// It takes modules from the user's own folders or collections.
    IsPersonal,
}

impl<'a> Use<'a> {
    pub(super) fn of(command: &[&'a str]) -> Option<Self> {
        // The number of a stream may have stood before a redirection.
        let is_redirection = |word: &&str| word.len() == 1 && word.as_bytes()[0].is_ascii_digit();
        let (program, rest) = command.split_first()?;
        let words: Vec<_> = rest.iter().copied().filter(|word| !word.starts_with('-')).collect();
        let names = |names: &[&'a str]| {
            Self::Loads(names.iter().copied().take_while(|word| !is_redirection(word)).collect())
        };
        match (*program, &words[..]) {
            ("module" | "ml", ["load" | "add", rest @ ..]) => Some(names(rest)),
            ("module" | "ml", ["swap" | "switch", _, rest @ ..]) if !rest.is_empty() => Some(names(rest)),
            ("module" | "ml", ["swap" | "switch", rest @ ..]) => Some(names(rest)),
            ("module" | "ml", ["restore" | "use", ..]) => Some(Self::IsPersonal),
            ("ml", [first, ..]) if !MODULE_VERBS.split('|').any(|verb| verb == *first) => Some(names(&words)),
            _ => None,
        }
    }

    /// Why the command would not work, given what the sites share.
    pub(super) fn obstacle(&self, shared: &ModulesView) -> Option<String> {
        let Self::Loads(names) = self else { return Some("needs your own modules at this site".into()) };
        if let Some(name) = names.iter().find(|name| !Modules::is_name(name)) {
            return Some(format!(
                "has {name} in place of a module's name; write the name out, so that a site can be chosen for it"
            ));
        }
        let all = || shared.pools.iter().flat_map(|pool| &pool.names).map(String::as_str);
        let lacking = names.iter().find(|name| !all().any(|other| other == **name))?;
        let base = |name: &str| name.split('/').next().unwrap_or_default().to_lowercase();
        let others: std::collections::BTreeSet<_> =
            all().filter(|other| base(other) == base(lacking)).collect();
        let others: Vec<_> = others.into_iter().take(MOST_NAMED).collect();
        let hint = if others.is_empty() {
            "see `intertie modules`".into()
        } else {
            format!("they share {}", others.join(", "))
        };
        Some(format!(
            "needs the module {lacking}, which neither this site nor a partner shares with portable jobs; {hint}"
        ))
    }
}
