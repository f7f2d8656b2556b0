// A line over time.

import { h, svg } from './dom.js'
import { clock } from './format.js'

const WIDTH = 300
const HEIGHT = 80

/**
 * @param {string} title
 * @param {{time: number, value: number}[]} points Oldest first.
 * @param {(value: number) => string} format
 * @param {{top?: number, limit?: number}} scale The top of the axis is otherwise a little above the peak.
 */
export function chart(title, points, format, { top, limit } = {}) {
  const [first, last] = [points[0], points.at(-1)]
  if (!last) return h('figure', { class: 'card chart' }, h('figcaption', {}, title), h('p', { class: 'muted' }, 'Nothing measured yet'))
  const peak = Math.max(...points.map(({ value }) => value))
  const y = (/** @type {number} */ value) => (HEIGHT - 1 - ((HEIGHT - 2) * value) / Math.max(top ?? 1.2 * peak, peak, 1)).toFixed(1)
  const span = last.time - first.time
  const line = span === 0 ? `0,${y(last.value)} ${WIDTH},${y(last.value)}`
    : points.map(({ time, value }) => `${((WIDTH * (time - first.time)) / span).toFixed(1)},${y(value)}`).join(' ')
  const label = `${title} from ${clock(first.time)} to ${clock(last.time)}, with a peak of ${format(peak)}`
  return h('figure', { class: 'card chart' },
    h('figcaption', {}, title),
    h('p', {}, h('strong', {}, format(last.value)), limit ? h('span', { class: 'muted' }, ` of ${format(limit)}`) : null),
    svg('svg', { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: 'none', role: 'img', 'aria-label': label },
      svg('polygon', { points: `0,${HEIGHT} ${line} ${WIDTH},${HEIGHT}` }),
      svg('polyline', { points: line })),
    h('p', { class: 'axis' }, h('span', {}, clock(first.time)), h('span', {}, `peak ${format(peak)}`), h('span', {}, clock(last.time))))
}
