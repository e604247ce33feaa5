--
-- PostgreSQL database dump
--

\restrict gym

-- Dumped from database version 18.6
-- Dumped by pg_dump version 18.6

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET transaction_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: booking_status; Type: TYPE; Schema: public; Owner: gym
--

CREATE TYPE public.booking_status AS ENUM (
    'held',
    'confirmed',
    'cancelled'
);


ALTER TYPE public.booking_status OWNER TO gym;

SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: bookings; Type: TABLE; Schema: public; Owner: gym
--

CREATE TABLE public.bookings (
    id uuid NOT NULL,
    member_id uuid NOT NULL,
    lesson_id uuid NOT NULL,
    status public.booking_status NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);


ALTER TABLE public.bookings OWNER TO gym;

--
-- Name: lessons; Type: TABLE; Schema: public; Owner: gym
--

CREATE TABLE public.lessons (
    id uuid NOT NULL,
    title character varying NOT NULL,
    starts_at timestamp with time zone NOT NULL
);


ALTER TABLE public.lessons OWNER TO gym;

--
-- Name: members; Type: TABLE; Schema: public; Owner: gym
--

CREATE TABLE public.members (
    id uuid NOT NULL,
    email character varying NOT NULL,
    credits integer NOT NULL,
    suspended boolean NOT NULL,
    CONSTRAINT members_credits_check CHECK ((credits >= 0))
);


ALTER TABLE public.members OWNER TO gym;

--
-- Data for Name: bookings; Type: TABLE DATA; Schema: public; Owner: gym
--

COPY public.bookings (id, member_id, lesson_id, status, created_at) FROM stdin;
00757b7b-fe2a-43ad-9126-e072bb19baa4	73482a71-dcf7-44b9-9d92-3c97571a1c62	1dcb6347-80b8-462a-9dd5-092dd7eeac70	confirmed	2026-03-01 10:00:00+00
40f564d5-6ded-4782-89bb-5bcfd4fc699d	73482a71-dcf7-44b9-9d92-3c97571a1c62	462ce451-dbfe-486f-8074-72c2d4ba36d2	confirmed	2026-03-03 10:00:00+00
c9fe819f-6ee7-4dc1-8697-47042513ea3b	3fdd9ae4-4255-49a9-99f6-51c2f39b6405	462ce451-dbfe-486f-8074-72c2d4ba36d2	confirmed	2026-03-03 09:00:00+00
\.


--
-- Data for Name: lessons; Type: TABLE DATA; Schema: public; Owner: gym
--

COPY public.lessons (id, title, starts_at) FROM stdin;
1dcb6347-80b8-462a-9dd5-092dd7eeac70	Yoga	2026-03-09 18:00:00+00
3dbd5290-e31e-4961-a62d-83cd9a84e7c4	Spinning	2026-03-10 07:00:00+00
462ce451-dbfe-486f-8074-72c2d4ba36d2	Boxing	2026-03-11 19:00:00+00
\.


--
-- Data for Name: members; Type: TABLE DATA; Schema: public; Owner: gym
--

COPY public.members (id, email, credits, suspended) FROM stdin;
3fdd9ae4-4255-49a9-99f6-51c2f39b6405	ines@example.com	4	f
73482a71-dcf7-44b9-9d92-3c97571a1c62	tomas@example.com	2	f
408630a5-1878-4e7e-86cc-b6d2d39b9812	ravi@example.com	6	t
\.


--
-- Name: bookings bookings_pkey; Type: CONSTRAINT; Schema: public; Owner: gym
--

ALTER TABLE ONLY public.bookings
    ADD CONSTRAINT bookings_pkey PRIMARY KEY (id);


--
-- Name: lessons lessons_pkey; Type: CONSTRAINT; Schema: public; Owner: gym
--

ALTER TABLE ONLY public.lessons
    ADD CONSTRAINT lessons_pkey PRIMARY KEY (id);


--
-- Name: members members_email_key; Type: CONSTRAINT; Schema: public; Owner: gym
--

ALTER TABLE ONLY public.members
    ADD CONSTRAINT members_email_key UNIQUE (email);


--
-- Name: members members_pkey; Type: CONSTRAINT; Schema: public; Owner: gym
--

ALTER TABLE ONLY public.members
    ADD CONSTRAINT members_pkey PRIMARY KEY (id);


--
-- Name: bookings bookings_lesson_id_fkey; Type: FK CONSTRAINT; Schema: public; Owner: gym
--

ALTER TABLE ONLY public.bookings
    ADD CONSTRAINT bookings_lesson_id_fkey FOREIGN KEY (lesson_id) REFERENCES public.lessons(id);


--
-- Name: bookings bookings_member_id_fkey; Type: FK CONSTRAINT; Schema: public; Owner: gym
--

ALTER TABLE ONLY public.bookings
    ADD CONSTRAINT bookings_member_id_fkey FOREIGN KEY (member_id) REFERENCES public.members(id);


--
-- Name: TABLE bookings; Type: ACL; Schema: public; Owner: gym
--

GRANT SELECT ON TABLE public.bookings TO reporting;


--
-- PostgreSQL database dump complete
--

\unrestrict gym

