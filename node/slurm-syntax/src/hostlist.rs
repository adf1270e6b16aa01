//! Lists of hosts as Slurm writes them: `gpu[01-04,07],login1`.

use intertie_protocol::Pool;

const MOST: usize = Pool::MOST_NODES as usize;

pub fn expand(list: &str) -> Result<Vec<String>, String> {
    let wrong = || "write hosts like \"node[01-16,20],gpu1\"".to_owned();
    let mut depth = 0;
    let between = |c: char| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        depth == 0 && (c == ',' || c.is_whitespace())
    };
    let mut hosts = Vec::new();
    for item in list.split(between).filter(|item| !item.is_empty()) {
        let (mut names, mut rest) = (vec![String::new()], item);
        while let Some((text, more)) = rest.split_once('[') {
            let (ranges, more) = more.split_once(']').ok_or_else(wrong)?;
            let mut longer = Vec::new();
            for (name, range) in
                names.iter().flat_map(|name| ranges.split(',').map(move |range| (name, range)))
            {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let (width, [first, last]) =
                    (first.trim().len(), [first, last].map(|end| end.trim().parse::<u64>()));
                let (first, last) =
                    first.ok().zip(last.ok()).filter(|ends| ends.0 <= ends.1).ok_or_else(wrong)?;
                if item.len() > 1 << 20 || name.len() + text.len() + width > 255 {
                    return Err("a host's name has at most 255 bytes".into());
                }
                if last - first >= (MOST - hosts.len() - longer.len()) as u64 {
                    return Err(format!("a list has at most {MOST} hosts"));
                }
                longer.extend((first..=last).map(|number| format!("{name}{text}{number:0width$}")));
            }
            (names, rest) = (longer, more);
        }
        hosts.extend(names.into_iter().map(|name| name + rest));
        if hosts.len() > MOST {
            return Err(format!("a list has at most {MOST} hosts"));
        }
    }
    let is_plain = |host: &String| host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.@".contains(&b));
    hosts.iter().all(is_plain).then_some(hosts).ok_or_else(wrong)
}

/// Writes the hosts as such a list, and keeps their order.
pub fn compress<'a>(hosts: impl IntoIterator<Item = &'a String>) -> String {
    let split = |host: &'a String| host.split_at(host.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let follows = |one: &(&str, &str), next: &(&str, &str)| {
        let after = one.1.parse::<u32>().map(|number| format!("{:01$}", u64::from(number) + 1, one.1.len()));
        one.0 == next.0 && after.is_ok_and(|after| after == next.1)
    };
    let run = |run: &[(&str, &str)]| match run {
        [(stem, first), .., (_, last)] => format!("{stem}[{first}-{last}]"),
        _ => [run[0].0, run[0].1].concat(),
    };
    hosts.into_iter().map(split).collect::<Vec<_>>().chunk_by(follows).map(run).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_expanded_and_compressed_in_its_order() {
        let hosts = expand("r[1-2]n[08-10], gpu[9-11,3] login").unwrap();
        assert_eq!(hosts[2..8], ["r1n10", "r2n08", "r2n09", "r2n10", "gpu9", "gpu10"]);
        assert_eq!(compress(&hosts), "r1n[08-10],r2n[08-10],gpu[9-11],gpu3,login");
    }

    #[test]
    fn a_list_that_is_broken_or_endless_is_refused() {
        for list in ["n[1-", "n[3-1]", "n]", "n[0-18446744073709551615]", "a[1-999]b[1-999]", "a;b"] {
            assert!(expand(list).is_err(), "{list}");
        }
    }
}
