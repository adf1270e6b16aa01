//! Shell lines that run at a job's host before its command. They travel as part of the command, and views hide them.

/// Returns a command that first runs `preamble`, which has `values` as its arguments and holds none of them.
pub fn after(preamble: &str, values: Vec<String>, command: Vec<String>) -> Vec<String> {
    let script = format!("{preamble}shift {}; exec \"$@\"", values.len());
    ["/bin/sh".into(), "-ec".into(), script, "intertie".into()]
        .into_iter()
        .chain(values)
        .chain(command)
        .collect()
}

/// Returns the user's own words of a command, without what [`after`] has put before them.
pub(crate) fn as_typed(mut command: &[String]) -> &[String] {
    while let [shell, _, script, name, rest @ ..] = command
        && [shell, name] == ["/bin/sh", "intertie"]
        && let Some((_, count)) =
            script.strip_suffix("; exec \"$@\"").and_then(|start| start.rsplit_once("shift "))
        && let Some(typed) = count.parse().ok().and_then(|count: usize| rest.get(count..))
    {
        command = typed;
    }
    command
}
