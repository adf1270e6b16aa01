//! Slurm's patterns for the names of files, such as `%x-%4a.out`.

/// Returns the file name that a pattern gives for the task of this rank. `variable` looks up the job's variables.
pub fn expand(pattern: &str, rank: u32, variable: &dyn Fn(&str) -> Option<String>) -> String {
    if pattern.contains('\\') {
        return pattern.replace('\\', "");
    }
    let (mut name, mut rest) = (String::new(), pattern);
    while let Some((text, more)) = rest.split_once('%') {
        let after = more.trim_start_matches(|c: char| c.is_ascii_digit());
        let width = more[..more.len() - after.len()].parse().unwrap_or(0).min(10);
        let padded = |number: String| format!("{number:0>width$}");
        let value = match after.bytes().next() {
            Some(b'%') => Some("%".into()),
            Some(b'A') => variable("SLURM_ARRAY_JOB_ID").or_else(|| variable("SLURM_JOB_ID")).map(padded),
            Some(b'a') => variable("SLURM_ARRAY_TASK_ID").or(Some("4294967294".into())).map(padded),
            Some(b'b') => {
                let index = variable("SLURM_ARRAY_TASK_ID").and_then(|index| index.parse().ok());
                Some(padded((index.unwrap_or(u32::MAX - 1) % 10).to_string()))
            }
            Some(b'j' | b'S') => variable("SLURM_JOB_ID").map(padded),
            Some(b'J') => variable("SLURM_JOB_ID").map(|job| {
                padded(job) + &variable("SLURM_STEP_ID").map_or(String::new(), |step| format!(".{step}"))
            }),
            Some(b't') => Some(padded(rank.to_string())),
            Some(b'n' | b'r') => Some(padded("0".into())),
            Some(b'N') => Some("localhost".into()),
            Some(b's') => variable("SLURM_STEP_ID").or(Some("batch".into())),
            Some(b'u') => variable("SLURM_JOB_USER"),
            Some(b'x') => variable("SLURM_JOB_NAME").map(|name| name.replace('/', "_")),
            _ => None,
        };
        rest = if value.is_some() { &after[1..] } else { more };
        name.extend([text, value.as_deref().unwrap_or("%")]);
    }
    name + rest
}
