//! Splits Python source into tokens, so that comments, strings and formatting cannot be mistaken
//! for code. It accepts any text.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenKind {
    /// An identifier, a keyword or the digits of a number.
    Word,
    /// Its text excludes the quotes. A prefix such as `r` is a separate word.
    String,
    /// One character. A newline outside brackets is one too.
    Punctuation,
}

#[derive(Debug)]
pub struct Token {
    pub kind: TokenKind,
    pub text: String,
    pub line_number: usize,
    /// The number of brackets around it. A bracket is outside itself.
    pub depth: usize,
}

impl Token {
    /// Whether this is the word or the punctuation `text`.
    pub fn is(&self, text: &str) -> bool {
        self.kind != TokenKind::String && self.text == text
    }
}

pub fn tokenize(source: &str) -> Vec<Token> {
    let is_word = |character: char| character.is_alphanumeric() || character == '_';
    let (mut tokens, mut rest, mut line_number, mut depth) = (Vec::new(), source, 1, 0usize);
    while let Some(first) = rest.chars().next() {
        let find_end = |position: Option<usize>| position.unwrap_or(rest.len());
        let (len, token) = match first {
            '#' => (find_end(rest.find('\n')), None),
            '\\' => (find_end(rest.find('\n').map(|position| position + 1)), None),
            '\n' if depth == 0 => (1, Some((TokenKind::Punctuation, "\n"))),
            _ if first.is_whitespace() => (first.len_utf8(), None),
            '"' | '\'' => {
                let (len, text) = scan_string(rest);
                (len, Some((TokenKind::String, text)))
            }
            _ if is_word(first) => {
                let len = find_end(rest.find(|character| !is_word(character)));
                (len, Some((TokenKind::Word, &rest[..len])))
            }
            _ => (first.len_utf8(), Some((TokenKind::Punctuation, &rest[..first.len_utf8()]))),
        };
        depth = depth.saturating_sub(")]}".contains(first).into());
        tokens.extend(token.map(|(kind, text)| Token {
            kind,
            text: text.into(),
            line_number,
            depth,
        }));
        depth += usize::from("([{".contains(first));
        line_number += rest[..len].matches('\n').count();
        rest = &rest[len..];
    }
    tokens
}

/// Returns the length of the string literal that `source` starts with, and its contents.
fn scan_string(source: &str) -> (usize, &str) {
    let is_triple = source.starts_with("\"\"\"") || source.starts_with("'''");
    let (quote, body) = source.split_at(if is_triple { 3 } else { 1 });
    let mut characters = body.char_indices();
    while let Some((index, character)) = characters.next() {
        if character == '\\' {
            characters.next();
        } else if body[index..].starts_with(quote) {
            return (index + 2 * quote.len(), &body[..index]);
        }
    }
    (source.len(), body)
}

#[test]
fn comments_and_strings_are_not_code() {
    let tokens = tokenize("f(a, # '\n '#\\'', \"\"\"\"é\n\"\"\") \\\n + é\nb '");
    let texts: Vec<_> = tokens.iter().map(|token| &*token.text).collect();
    assert_eq!(texts, ["f", "(", "a", ",", "#\\'", ",", "\"é\n", ")", "+", "é", "\n", "b", ""]);
    assert_eq!((tokens[2].depth, tokens[7].depth, tokens[11].line_number), (1, 0, 5));
}
