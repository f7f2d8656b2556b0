//! A Dockerfile's words: quotes, escapes and variables.

use std::iter::Peekable;
use std::str::Chars;

use thawbox_copy::wildcard;

/// Longer ones come first.
const OPERATORS: [&str; 12] = [":-", ":+", ":?", "##", "%%", "//", "-", "+", "?", "#", "%", "/"];
const MAX_DEPTH: usize = 16;
/// The most that Linux takes in one variable. It keeps a recipe from doubling a value step by step.
const MAX_BYTES: usize = 128 << 10;

/// A variable's value, if it is set.
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Text with variables in it.
#[derive(Clone, Debug, Default)]
pub struct Word(Vec<Part>);

#[derive(Clone, Debug)]
enum Part {
    Text(String),
    /// `${NAME}` has no operator, and only `/` and `//` have a replacement.
    Variable {
        name: String,
        operator: &'static str,
        operand: Word,
        replacement: Word,
    },
}

struct Lexer<'a> {
    rest: Peekable<Chars<'a>>,
    escape: char,
    has_quotes: bool,
    depth: usize,
}

impl Word {
    pub fn literal(text: &str) -> Self {
        Self(vec![Part::Text(text.into())])
    }

    /// Reads a word as a shell would, with this `escape` character.
    pub fn parse(text: &str, escape: char) -> Result<Self, String> {
        Lexer { rest: text.chars().peekable(), escape, has_quotes: true, depth: 0 }.until(&[], false)
    }

    /// Reads text in which quotes are ordinary characters, as in a heredoc.
    pub fn parse_unquoted(text: &str) -> Result<Self, String> {
        Lexer { rest: text.chars().peekable(), escape: '\\', has_quotes: false, depth: 0 }.until(&[], true)
    }

    pub fn expand(&self, lookup: Lookup) -> Result<String, String> {
        let mut output = String::new();
        let mut expanded = 0;
        for part in &self.0 {
            match part {
                Part::Text(text) => output += text,
                Part::Variable { name, operator, operand, replacement } => {
                    let operands = (operand.expand(lookup), replacement.expand(lookup)?);
                    let value = substitute(name, lookup(name), operator, operands)?;
                    expanded += value.len();
                    output += &value;
                }
            }
            if expanded > MAX_BYTES {
                return Err(format!("its variables expand to more than {} KiB", MAX_BYTES >> 10));
            }
        }
        Ok(output)
    }

    /// Whether it edits a value by a pattern, which can take long.
    pub fn has_patterns(&self) -> bool {
        self.0.iter().any(|part| match part {
            Part::Text(_) => false,
            Part::Variable { operator, operand, .. } => {
                operator.contains(['#', '%', '/']) || operand.has_patterns()
            }
        })
    }

    fn push(&mut self, next: char) {
        match self.0.last_mut() {
            Some(Part::Text(text)) => text.push(next),
            _ => self.0.push(Part::Text(next.into())),
        }
    }
}

/// An error in the operand counts only if the operand is used.
fn substitute(
    name: &str,
    value: Option<String>,
    operator: &str,
    (operand, replacement): (Result<String, String>, String),
) -> Result<String, String> {
    let is_set = value.as_ref().is_some_and(|value| !value.is_empty() || !operator.starts_with(':'));
    let value = value.unwrap_or_default();
    match (operator.trim_start_matches(':'), is_set) {
        ("-", false) | ("+", true) => operand,
        ("?", false) => Err(format!("{name} is not set: {}", operand?)),
        ("" | "-" | "+" | "?", _) => Ok(value),
        _ => edit(&value, operator, &operand?, &replacement),
    }
}

/// Removes or replaces what `pattern` matches.
fn edit(value: &str, operator: &str, pattern: &str, replacement: &str) -> Result<String, String> {
    const MAX_EDITED: usize = 1024;
    if value.len().max(pattern.len()) > MAX_EDITED {
        return Err(format!("a pattern, and the value that it edits, can have at most {MAX_EDITED} bytes"));
    }
    let pattern = wildcard(pattern).map_err(|error| error.to_string())?;
    let cuts = Vec::from_iter((0..=value.len()).filter(|index| value.is_char_boundary(*index)));
    let mut prefixes = cuts.iter().filter(|end| pattern.matches(&value[..**end])).map(|end| &value[*end..]);
    let mut suffixes =
        cuts.iter().filter(|start| pattern.matches(&value[**start..])).map(|start| &value[..*start]);
    let rest = match operator {
        "#" => prefixes.next(),
        "##" => prefixes.next_back(),
        "%" => suffixes.next_back(),
        "%%" => suffixes.next(),
        _ => {
            let mut output = String::new();
            let mut done = 0;
            for &start in &cuts {
                let may_match = start >= done && (operator == "//" || done == 0);
                let mut ends = cuts.iter().rev().take_while(|end| may_match && **end > start);
                if let Some(&end) = ends.find(|end| pattern.matches(&value[start..**end])) {
                    output.extend([&value[done..start], replacement]);
                    done = end;
                }
            }
            return Ok(output + &value[done..]);
        }
    };
    Ok(rest.unwrap_or(value).into())
}

impl Lexer<'_> {
    /// Reads up to one of `stops`, which it leaves. Inside quotes, an escape character escapes only a few others.
    fn until(&mut self, stops: &[char], is_quoted: bool) -> Result<Word, String> {
        let mut word = Word::default();
        while let Some(next) = self.rest.next_if(|next| !stops.contains(next)) {
            match next {
                '$' => self.variable(&mut word, is_quoted)?,
                '\'' if self.has_quotes && !is_quoted => loop {
                    match self.rest.next().ok_or("a ' is not closed")? {
                        '\'' => break,
                        other => word.push(other),
                    }
                },
                '"' if self.has_quotes && !is_quoted => {
                    word.0.extend(self.until(&['"'], true)?.0);
                    self.rest.next().ok_or("a \" is not closed")?;
                }
                _ if next == self.escape => {
                    let has_quotes = self.has_quotes;
                    let is_special =
                        |other: &char| ['$', next].contains(other) || (has_quotes && *other == '"');
                    word.push(self.rest.next_if(|other| !is_quoted || is_special(other)).unwrap_or(next));
                }
                other => word.push(other),
            }
        }
        Ok(word)
    }

    fn variable(&mut self, word: &mut Word, is_quoted: bool) -> Result<(), String> {
        let has_braces = self.rest.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| self.rest.next_if(|next| next.is_alphanumeric() || *next == '_')).collect();
        if name.is_empty() && !has_braces {
            word.push('$');
            return Ok(());
        }
        let [mut operand, mut replacement] = Default::default();
        let mut operator = "";
        if has_braces && (name.is_empty() || self.rest.next_if_eq(&'}').is_none()) {
            let ahead: String = self.rest.clone().take(2).collect();
            let known =
                OPERATORS.into_iter().find(|operator| !name.is_empty() && ahead.starts_with(operator));
            operator = known.ok_or_else(|| {
                format!("${{{name}{ahead} is not a substitution that a Dockerfile can have")
            })?;
            self.rest.nth(operator.len() - 1);
            self.depth += 1;
            if self.depth > MAX_DEPTH {
                return Err(format!("substitutions are nested more than {MAX_DEPTH} deep"));
            }
            let replaces = operator.starts_with('/');
            operand =
                self.until(if replaces { &['/', '}'] } else { &['}'] }, is_quoted && !self.has_quotes)?;
            if replaces && self.rest.next_if_eq(&'/').is_some() {
                replacement = self.until(&['}'], is_quoted && !self.has_quotes)?;
            }
            self.rest.next().ok_or_else(|| format!("${{{name} is not closed"))?;
            self.depth -= 1;
        }
        word.0.push(Part::Variable { name, operator, operand, replacement });
        Ok(())
    }
}

/// Splits at the spaces that are neither quoted nor escaped, and leaves the quotes in.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let mut quote = None;
    let mut is_escaped = false;
    let is_separator = |next: char| {
        if std::mem::take(&mut is_escaped) {
            return false;
        }
        match quote {
            Some(open) if open == next => quote = None,
            None if next == '"' || next == '\'' => quote = Some(next),
            Some('\'') => {}
            _ => is_escaped = next == escape,
        }
        quote.is_none() && next.is_whitespace()
    };
    text.split(is_separator).filter(|word| !word.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lookup(name: &str) -> Option<String> {
        [("V", "3.12.4"), ("EMPTY", "")]
            .into_iter()
            .find(|(known, _)| *known == name)
            .map(|(_, value)| value.into())
    }

    #[test]
    fn words_expand_as_in_docker() {
        for (text, expected) in [
            (r#"a"$V b"'$V'\$V\ $"#, "a3.12.4 b$V$V $"),
            (r#""a\b\"""#, r#"a\b""#),
            ("${NO:-${V}x}|${EMPTY-a}|${EMPTY:-a}|${V:+set}|${NO+set}", "3.12.4x||a|set|"),
            ("${V%.*} ${V%%.*} ${V#*.} ${V##*.} ${V/./_} ${V//./}", "3.12 3 12.4 4 3_12.4 3124"),
        ] {
            assert_eq!(Word::parse(text, '\\').unwrap().expand(&lookup).unwrap(), expected);
        }
        let heredoc = Word::parse_unquoted(r#"it's "$V" \$V \n"#).unwrap();
        assert_eq!(heredoc.expand(&lookup).unwrap(), r#"it's "3.12.4" $V \n"#);
    }

    #[test]
    fn a_malformed_word_is_refused_with_the_cause() {
        for (text, cause) in
            [("'a", "not closed"), ("${V:1}", "${V:1"), ("${V:-a", "not closed"), ("${}", "substitution")]
        {
            assert!(Word::parse(text, '\\').unwrap_err().contains(cause), "{text}");
        }
        assert_eq!(
            Word::parse("${NO:?give it}", '\\').unwrap().expand(&lookup).unwrap_err(),
            "NO is not set: give it"
        );
    }

    #[test]
    fn quotes_and_escapes_hold_words_together() {
        assert_eq!(split(r#"a="b c"  d=e\ f 'g\' h"#, '\\'), [r#"a="b c""#, r"d=e\ f", r"'g\'", "h"]);
    }
}
