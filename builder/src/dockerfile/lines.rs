//! Cuts a Dockerfile into instructions: directives, comments, continued lines and heredocs.

use crate::word::split;

/// One instruction, on one line.
pub struct Instruction {
    /// The number of its first line.
    pub line: usize,
    /// In capitals.
    pub keyword: String,
    /// Each `--NAME=VALUE` or `--NAME` in front of the arguments.
    pub flags: Vec<(String, String)>,
    pub arguments: String,
    pub heredocs: Vec<Heredoc>,
}

pub struct Heredoc {
    pub name: String,
    /// Whether its name has no quotes, so that variables in it are expanded.
    pub expands: bool,
    /// Without the tabs that `<<-` strips.
    pub content: String,
}

/// The number of a line, and what is wrong with it.
pub type SyntaxError = (usize, String);

/// Returns the instructions, and the escape character.
pub fn read(text: &str) -> Result<(Vec<Instruction>, char), SyntaxError> {
    let escape = read_directives(text)?;
    let mut lines = (1..).zip(text.lines().map(|line| line.trim_end_matches('\r')));
    let mut instructions = Vec::new();
    let has_content =
        |(_, text): &(usize, &str)| !text.trim().is_empty() && !text.trim_start().starts_with('#');
    while let Some((line, first)) = lines.find(has_content) {
        let mut whole = String::new();
        let mut part = first.trim_start();
        while let Some(start) = part.trim_end_matches([' ', '\t']).strip_suffix(escape) {
            whole += start;
            part = lines.find(has_content).map_or("", |(_, text)| text);
        }
        whole += part;
        let (keyword, mut rest) = first_word(whole.trim(), escape);
        let mut instruction = Instruction {
            line,
            keyword: keyword.to_uppercase(),
            flags: Vec::new(),
            arguments: String::new(),
            heredocs: Vec::new(),
        };
        while let Some(flag) = rest.strip_prefix("--") {
            let (flag, later) = first_word(flag, escape);
            let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
            instruction.flags.push((name.into(), value.into()));
            rest = later;
        }
        instruction.arguments = rest.into();
        if ["RUN", "COPY", "ADD"].contains(&&*instruction.keyword) && json_array(rest).is_none() {
            for (name, expands, strips_tabs) in heredoc_markers(rest) {
                let mut content = String::new();
                loop {
                    let (_, text) =
                        lines.next().ok_or_else(|| (line, format!("no line ends the heredoc {name}")))?;
                    let text = if strips_tabs { text.trim_start_matches('\t') } else { text };
                    if text == name {
                        break;
                    }
                    content.extend([text, "\n"]);
                }
                instruction.heredocs.push(Heredoc { name, expands, content });
            }
        }
        let is_garbled = |text: &str| text.contains([char::REPLACEMENT_CHARACTER, '\0']);
        if is_garbled(&whole) || instruction.heredocs.iter().any(|heredoc| is_garbled(&heredoc.content)) {
            return Err((line, "it is not text in UTF-8; save the file in that encoding".into()));
        }
        instructions.push(instruction);
    }
    Ok((instructions, escape))
}

/// The exec form of a command, or a list of paths.
pub fn json_array(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

/// Returns the escape character.
fn read_directives(text: &str) -> Result<char, SyntaxError> {
    let mut escape = '\\';
    let directives = text.lines().map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
    for (line, (name, value)) in (1..).zip(directives) {
        match (&*name.trim().to_lowercase(), value.trim()) {
            ("escape", "\\") | ("check", _) => {}
            ("escape", "`") => escape = '`',
            ("escape", other) => {
                return Err((line, format!("the escape character must be \\ or `, not {other:?}")));
            }
            ("syntax", frontend) if frontend.contains("docker/dockerfile") => {}
            ("syntax", other) => return Err((line, format!("the syntax {other:?} is not supported"))),
            _ => break,
        }
    }
    Ok(escape)
}

fn first_word(text: &str, escape: char) -> (&str, &str) {
    let word = split(text, escape).first().copied().filter(|word| text.starts_with(word)).unwrap_or_default();
    (word, text[word.len()..].trim_start())
}

/// Each heredoc's name, whether it expands, and whether its tabs are stripped.
fn heredoc_markers(text: &str) -> Vec<(String, bool, bool)> {
    let mut markers = Vec::new();
    let mut words = split(text, '\\').into_iter();
    while let Some(word) = words.next() {
        let Some(rest) = word.trim_start_matches(|next: char| next.is_ascii_digit()).strip_prefix("<<")
        else {
            continue;
        };
        let name = rest.strip_prefix('-').unwrap_or(rest);
        let name = if name.is_empty() { words.next().unwrap_or_default() } else { name };
        let name = name.split(['>', ';', '|', '&']).next().unwrap_or_default();
        let bare = name.replace(['"', '\'', '\\'], "");
        // Anything else is a shift or a here-string.
        if bare.starts_with(|first: char| first.is_alphabetic() || "_.".contains(first))
            && !bare.contains(['<', ')'])
        {
            markers.push((bare.clone(), bare == name, rest.starts_with('-')));
        }
    }
    markers
}
