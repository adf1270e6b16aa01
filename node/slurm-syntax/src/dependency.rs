//! Lists of dependencies, as in `--dependency=afterok:1f2e:77,singleton`.

use crate::text::quoted;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    After,
    AfterOk,
    AfterAny,
    AfterNotOk,
    AfterCorr,
    Singleton,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct List {
    /// Each kind of condition, with the ids that it names and the minutes of delay after each.
    pub terms: Vec<(Kind, Vec<(String, u32)>)>,
    /// Whether one condition is enough.
    pub is_any: bool,
}

impl List {
    pub fn ids(&self) -> impl Iterator<Item = (Kind, &str)> {
        self.terms.iter().flat_map(|(kind, ids)| ids.iter().map(|(id, _)| (*kind, id.as_str())))
    }
}

/// Reads a list. Ids may also stand on lines of their own, as `submit` prints those of an array.
pub fn read(text: &str) -> Result<List, String> {
    let is_any = text.contains('?');
    if is_any && text.contains(',') {
        return Err("a dependency has either `,` between its parts or `?`, and not both".into());
    }
    let parts = text.split([',', '?']).filter(|part| !part.trim().is_empty());
    Ok(List { terms: parts.map(term).collect::<Result<_, _>>()?, is_any })
}

fn term(part: &str) -> Result<(Kind, Vec<(String, u32)>), String> {
    let mut words = part
        .split(|letter: char| letter == ':' || letter.is_whitespace())
        .filter(|word| !word.is_empty())
        .peekable();
    // Slurm reads an id that has no type before it as afterany.
    let is_type = |word: &&str| !word.bytes().all(|byte| byte.is_ascii_hexdigit() || b"_+*".contains(&byte));
    let word = words.next_if(is_type).unwrap_or("afterany");
    let kind = match word.to_ascii_lowercase().as_str() {
        "after" => Kind::After,
        "afterok" => Kind::AfterOk,
        "afterany" => Kind::AfterAny,
        "afternotok" => Kind::AfterNotOk,
        "aftercorr" => Kind::AfterCorr,
        "singleton" => Kind::Singleton,
        _ => {
            let known = "after, afterok, afterany, afternotok, aftercorr and singleton";
            return Err(format!(
                "{} is no type of dependency that Intertie judges; those are {known}",
                quoted(word)
            ));
        }
    };
    let id = |word: &str| {
        let (id, delay) = word.split_once('+').unwrap_or((word, "0"));
        let minutes = delay.parse().ok().filter(|minutes| *minutes == 0 || kind == Kind::After);
        let wrong = || format!("in {}, only `after` takes a delay, and that in whole minutes", quoted(word));
        Ok((id.trim_end_matches("_*").to_owned(), minutes.ok_or_else(wrong)?))
    };
    let ids: Vec<_> = words.map(id).collect::<Result<_, String>>()?;
    match (kind, ids.is_empty()) {
        (Kind::Singleton, false) => Err("singleton takes no ids; write it like afterok:ID,singleton".into()),
        (Kind::Singleton, true) | (_, false) => Ok((kind, ids)),
        // This is what `afterok:$ID` comes to when the command that should have given the id has failed.
        (_, true) => Err(format!("{} names no job; write it like {word}:ID", quoted(part.trim()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_however_it_is_spaced_and_cased() {
        let clean = read("afterok:1f:2e_3,after:77+5,singleton").unwrap();
        assert_eq!(
            clean.ids().collect::<Vec<_>>(),
            [(Kind::AfterOk, "1f"), (Kind::AfterOk, "2e_3"), (Kind::After, "77")]
        );
        assert_eq!(read(" AfterOK:1f\r\n2e_3 , after:77+5,SINGLETON,").unwrap(), clean);
        assert_eq!(
            read("77_*?78").unwrap(),
            List { is_any: true, ..read("afterany:77,afterany:78").unwrap() }
        );
    }

    #[test]
    fn a_list_that_would_be_taken_for_less_than_it_says_is_refused() {
        for (list, cause) in [
            ("afterok:", "names no job"),
            ("afterok:1,afterok:2?afterok:3", "not both"),
            ("afterok:1+5", "only `after`"),
            ("afterburstbuffer:1", "no type"),
            ("singleton:1", "takes no ids"),
        ] {
            assert!(read(list).unwrap_err().contains(cause), "{list}");
        }
    }
}
