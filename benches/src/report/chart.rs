//! The times as an SVG bar chart. Each group of rows that was measured side by side has a scale of its own.

use super::{Report, Row, Subject, Unit, figure, word};

const WIDTH: f64 = 900.0;
const LABEL_WIDTH: f64 = 400.0;
const LONGEST_BAR: f64 = 400.0;
const LINE: f64 = 20.0;
const MAX_LABEL: usize = 60;

impl Report {
    /// The chart, as an SVG document.
    pub fn chart(&self) -> String {
        let mut shapes = vec![
            text(10.0, LINE, &self.machine.summary(), "start"),
            text(10.0, 2.0 * LINE, "Bars are medians, and whiskers reach the 95th percentile.", "start"),
        ];
        let mut y = 2.0 * LINE;
        let timed: Vec<_> = self.rows.iter().filter(|row| row.unit == Unit::Milliseconds).collect();
        for group in timed.chunk_by(|left, right| left.group() == right.group()) {
            let scale =
                LONGEST_BAR / group.iter().map(|row| row.percentile(95)).fold(f64::MIN_POSITIVE, f64::max);
            y += LINE / 2.0;
            for row in group {
                y += LINE;
                shapes.push(bar(row, y, scale));
            }
        }
        let height = y + LINE;
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" \
             font-family=\"sans-serif\" font-size=\"13\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}\n</svg>\n",
            shapes.join("\n")
        )
    }
}

fn bar(row: &Row, y: f64, scale: f64) -> String {
    let label = format!("{} {}: {}", word(row.subject), row.scenario.name(), row.case);
    let label: String = label.chars().take(MAX_LABEL).collect();
    let colour = if row.subject == Subject::Thawbox { "#1f6fb5" } else { "#d98324" };
    let length = row.percentile(50) * scale;
    let end = LABEL_WIDTH + row.percentile(95) * scale;
    let top = y - 12.0;
    let middle = y - 5.0;
    let tip = LABEL_WIDTH + length;
    format!(
        "{}<rect x=\"{LABEL_WIDTH}\" y=\"{top}\" width=\"{length:.1}\" height=\"14\" fill=\"{colour}\"/>\
         <path d=\"M{tip:.1} {middle}H{end:.1}m0 -4v8\" stroke=\"black\" fill=\"none\"/>{}",
        text(LABEL_WIDTH - 8.0, y, &label, "end"),
        text(end + 6.0, y, &format!("{} ms", figure(row.percentile(50))), "start"),
    )
}

fn text(x: f64, y: f64, content: &str, anchor: &str) -> String {
    let content =
        thawbox_sandbox::printable(content).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<text x=\"{x:.1}\" y=\"{y}\" text-anchor=\"{anchor}\">{content}</text>")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_command_stays_text() {
        assert!(text(0.0, 0.0, "a</text>&\x01", "end").ends_with(r">a&lt;/text&gt;&amp;\u{1}</text>"));
    }
}
