// The pools that serve the tenant: how full they are, and how long starts take.

import { get } from './api.js'
import { chart } from './chart.js'
import { empty, failure, h, loading, poll, redraw } from './dom.js'
import { counted, milliseconds } from './format.js'

/** @typedef {{time: string, ms: number, from_pool: boolean}} Start */
/** @typedef {{template: string, server: string | null, size: number, waiting: number, problem: string | null, starts: Start[]}} Pool */

/** @type {(starts: Start[]) => string} */
function describe(starts) {
  if (starts.length === 0) return 'none yet'
  const times = starts.map(({ ms }) => ms).sort((left, right) => left - right)
  return `${counted(starts.length, 'start')}, median ${milliseconds(times[Math.floor(times.length / 2)])}`
}

/** @type {(pool: Pool) => HTMLElement} */
const card = ({ template, server, size, waiting, problem, starts }) =>
  h('div', { class: 'card pool' },
    h('div', {},
      h('h2', {}, template, server && h('span', { class: 'muted' }, ` on ${server}`)),
      h('p', {}, h('strong', {}, String(waiting)), h('span', { class: 'muted' }, ` of ${size} waiting`)),
      h('progress', { max: Math.max(size, 1), value: waiting, 'aria-label': `Guests waiting for ${template}` }),
      problem && failure(`It does not fill: ${problem}`),
      h('dl', {},
        h('div', {}, h('dt', {}, 'From the pool'), h('dd', {}, describe(starts.filter((start) => start.from_pool)))),
        h('div', {}, h('dt', {}, 'Without it'), h('dd', {}, describe(starts.filter((start) => !start.from_pool)))))),
    chart('Time to start', starts.map(({ time, ms }) => ({ time: Date.parse(time), value: ms })), milliseconds))

/** @type {(signal: AbortSignal) => HTMLElement} */
export function poolsPage(signal) {
  const list = h('div', {}, loading())
  const { notice } = poll(signal, 2000, async () => {
    /** @type {{pools: Pool[]}} */
    const { pools } = await get('v1/pools', signal)
    redraw(list, pools, () => pools.length > 0 ? pools.map(card) : [h('div', { class: 'card' },
      empty('No pool serves you', h('p', {}, 'The operator can add one with ', h('code', {}, 'thawbox serve --pool 2'), '.')))])
  })
  return h('section', {},
    h('div', { class: 'title' }, h('div', {}, h('h1', {}, 'Pools'), h('p', { class: 'muted' }, 'Guests that are restored before you ask for them'))),
    notice, list)
}
