// One sandbox's page.

import { ApiError, get } from './api.js'
import { chart } from './chart.js'
import { commandTab } from './command.js'
import { badge, empty, h, loading, poll, redraw, show } from './dom.js'
import { filesTab } from './files.js'
import { bytes, clock, relative, size, visible } from './format.js'
import { portsTab } from './ports.js'
import { actionButtons, busy } from './sandbox-actions.js'
import { timeline } from './timeline.js'

/** @typedef {import('./api.js').Detail} Detail */
/** @typedef {(sandbox: Detail, signal: AbortSignal) => HTMLElement} Tab */

/** @type {Record<string, [string, Tab]>} */
const TABS = {
  '': ['Overview', overviewTab],
  files: ['Files', filesTab],
  ports: ['Ports', portsTab],
  command: ['Run a command', commandTab],
}

/** @type {Tab} */
function overviewTab(sandbox, signal) {
  if (sandbox.state === 'paused') return timeline(sandbox.sandboxID, signal)
  const charts = h('div', { class: 'charts' }, loading())
  const { notice } = poll(signal, 3000, async () => {
    /** @type {Record<string, number>[]} */
    const samples = await get(`sandboxes/${sandbox.sandboxID}/metrics`, signal)
    const points = (/** @type {string} */ key) => samples.map((sample) => ({ time: sample.timestampUnix * 1000, value: sample[key] }))
    redraw(charts, samples.at(-1), () => [
      chart('CPU', points('cpuUsedPct'), (value) => `${Math.round(value)}%`, { top: 100 }),
      chart('Memory', points('memUsed'), bytes, { limit: sandbox.memoryMB * 2 ** 20 }),
      chart('Disk', points('diskUsed'), bytes, { limit: sandbox.diskSizeMB * 2 ** 20 }),
    ])
  })
  return h('div', {}, notice, charts, timeline(sandbox.sandboxID, signal))
}

/** @type {(sandbox: Detail) => [string, string][]} */
function factsOf(sandbox) {
  const end = sandbox.endAt.startsWith('9999') ? 'never' : relative(sandbox.endAt)
  /** @type {[string, string][]} */
  const own = [
    ['Template', sandbox.templateID],
    ['Size', size(sandbox)],
    ['Started', relative(sandbox.startedAt)],
    [sandbox.state === 'paused' ? 'Paused' : 'Stops', end],
  ]
  for (const { name, path } of sandbox.volumeMounts) own.push([`Volume ${name}`, path])
  return [...own, ...Object.entries(sandbox.metadata)]
}

/** @type {(id: string, tab: string, signal: AbortSignal) => HTMLElement} */
export function sandboxPage(id, tab, signal) {
  const [, drawTab] = Object.hasOwn(TABS, tab) ? TABS[tab] : TABS['']
  const [state, actions, facts] = [h('span'), h('div'), h('div')]
  const content = h('div', {}, loading())
  const tabs = h('nav', { class: 'tabs', 'aria-label': 'Views of the sandbox' }, ...Object.entries(TABS).map(([key, [title, draw]]) =>
    h('a', { href: `#/sandboxes/${id}/${key}`, 'aria-current': draw === drawTab && 'page' }, title)))
  let leavingTab = new AbortController()

  /** @type {(sandbox: Detail | null) => void} */
  const draw = (sandbox) => {
    tabs.hidden = !sandbox
    show(state, sandbox && badge(sandbox.state))
    redraw(actions, [sandbox?.state, busy.has(id)], () => [sandbox && actionButtons(sandbox, refresh)])
    redraw(facts, sandbox && [factsOf(sandbox), sandbox.rollback], () => sandbox ? [
      sandbox.rollback && h('p', { class: 'failure' },
        `It has crashed, and gone back to its pause of ${clock(sandbox.rollback.paused_at)}. Later work is lost.`),
      h('dl', {}, ...factsOf(sandbox).map(([name, value]) =>
        h('div', {}, h('dt', {}, visible(name)), h('dd', {}, visible(value))))),
    ] : [])
    redraw(content, [sandbox?.state, sandbox?.envdAccessToken], () => {
      leavingTab.abort()
      leavingTab = new AbortController()
      if (!sandbox) return [empty('This sandbox does not exist', h('p', {}, 'It has been removed, or its time has run out.'))]
      // A request into it could resume it.
      if (sandbox.state === 'paused' && drawTab !== overviewTab) return [empty('It is paused', h('p', {}, 'Resume it to look inside.'))]
      return [drawTab(sandbox, AbortSignal.any([signal, leavingTab.signal]))]
    })
  }

  const { notice, refresh } = poll(signal, 2000, async () => draw(await get(`sandboxes/${id}`, signal).catch((error) => {
    if (error instanceof ApiError && error.status === 404) return null
    throw error
  })))
  return h('section', {},
    h('a', { class: 'back', href: '#/sandboxes' }, 'Sandboxes'),
    h('div', { class: 'title' }, h('div', { class: 'named' }, h('h1', { class: 'id' }, id), state), actions),
    notice, facts, tabs, content)
}
