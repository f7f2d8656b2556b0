// The frame around the pages, and the choice of a page by the part of the address after `#`.

import { isSignedIn, signOut } from './api.js'
import { empty, h, show, toasts } from './dom.js'
import { poolsPage } from './pools.js'
import { sandboxPage } from './sandbox.js'
import { sandboxesPage } from './sandboxes.js'
import { signInPage } from './sign-in.js'
import { templatePage, templatesPage } from './templates.js'

const THEME = 'thawbox-theme'
const SECTIONS = { sandboxes: 'Sandboxes', templates: 'Templates', pools: 'Pools' }

const main = h('main', { tabindex: -1 })
const links = h('nav', { 'aria-label': 'Sections' })
const signOutButton = h('button', { class: 'quiet', click: () => signOut() }, 'Sign out')
let leaving = new AbortController()

/** @type {(section: string, name: string, part: string, signal: AbortSignal) => Node} */
function page(section, name, part, signal) {
  if (section === 'sandboxes') return name ? sandboxPage(name, part, signal) : sandboxesPage(signal)
  if (section === 'templates') return name ? templatePage(name, part, signal) : templatesPage(signal)
  if (section === 'pools') return poolsPage(signal)
  return empty('There is no such page', h('a', { href: '#/sandboxes' }, 'Go to your sandboxes'))
}

/** @type {(problem?: string) => void} */
function route(problem) {
  leaving.abort()
  leaving = new AbortController()
  signOutButton.hidden = links.hidden = !isSignedIn()
  if (!isSignedIn()) {
    document.title = 'Sign in · thawbox'
    show(main, signInPage(route, problem))
    return main.querySelector('input')?.focus()
  }
  // Ids and names need no escapes, so anything else is dropped, and cannot lead a request to another route.
  const parts = location.hash.split('/').slice(1).map((part) => part.replace(/[^\w.:-]|^\.+/g, ''))
  const [section, name = '', part = ''] = parts[0] ? parts : ['sandboxes']
  show(links, ...Object.entries(SECTIONS).map(([key, title]) =>
    h('a', { href: `#/${key}`, 'aria-current': key === section && 'page' }, title)))
  show(main, page(section, name, part, leaving.signal))
  document.title = `${main.querySelector('h1')?.textContent ?? 'Not found'} · thawbox`
  main.focus({ preventScroll: true })
}

function switchTheme() {
  const system = matchMedia('(prefers-color-scheme: dark)').matches ? 'dark' : 'light'
  const next = (localStorage.getItem(THEME) ?? system) === 'dark' ? 'light' : 'dark'
  if (next === system) localStorage.removeItem(THEME)
  else localStorage.setItem(THEME, next)
  applyTheme()
}

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME) ?? ''
}

applyTheme()
show(document.body,
  h('header', {},
    h('a', { class: 'brand', href: '#/sandboxes' }, h('img', { src: 'icon.svg', alt: '', width: 24, height: 24 }), 'thawbox'),
    links,
    h('button', { class: 'quiet theme', 'aria-label': 'Switch between light and dark', title: 'Light or dark', click: switchTheme }),
    signOutButton),
  main,
  toasts)
addEventListener('hashchange', () => route())
addEventListener('signout', (event) => route(/** @type {CustomEvent} */ (event).detail))
route()
