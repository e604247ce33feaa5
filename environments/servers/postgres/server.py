"""A gym's booking desk: an ordinary MCP server on SQLAlchemy, which knows nothing of mcp-evalenv."""

import os
from datetime import datetime
from typing import Any
from uuid import UUID, uuid4

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from sqlalchemy import CheckConstraint, DateTime, Enum, ForeignKey, create_engine, func, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker


class Record(DeclarativeBase):
    """A row with a random key."""

    type_annotation_map = {datetime: DateTime(timezone=True)}  # noqa: RUF012

    id: Mapped[UUID] = mapped_column(primary_key=True, default=uuid4, sort_order=-1)

    def shown(self) -> dict[str, Any]:
        return {column.name: getattr(self, column.name) for column in self.__table__.columns}


class Member(Record):
    """A member, who pays for each lesson with one credit."""

    __tablename__ = "members"
    __table_args__ = (CheckConstraint("credits >= 0"),)

    email: Mapped[str] = mapped_column(unique=True)
    credits: Mapped[int]
    suspended: Mapped[bool]


class Lesson(Record):
    """A lesson on the timetable."""

    __tablename__ = "lessons"

    title: Mapped[str]
    starts_at: Mapped[datetime]


class Booking(Record):
    """A member's place in a lesson."""

    __tablename__ = "bookings"

    member_id: Mapped[UUID] = mapped_column(ForeignKey("members.id"))
    lesson_id: Mapped[UUID] = mapped_column(ForeignKey("lessons.id"))
    status: Mapped[str] = mapped_column(Enum("held", "confirmed", "cancelled", name="booking_status"), default="held")
    created_at: Mapped[datetime] = mapped_column(server_default=func.now())


server = MCPServer("gym")
sessions = sessionmaker(create_engine(os.environ["DATABASE_URL"]))


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def find_member(email: str) -> dict[str, Any]:
    """Look a member up, with their bookings."""
    with sessions() as session:
        if (member := session.scalar(select(Member).filter_by(email=email))) is None:
            raise ToolError("There is no such member.")
        bookings = session.scalars(select(Booking).filter_by(member_id=member.id).order_by(Booking.created_at))
        return member.shown() | {"bookings": [booking.shown() for booking in bookings]}


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def list_lessons() -> dict[str, Any]:
    """The timetable."""
    with sessions() as session:
        return {"lessons": [lesson.shown() for lesson in session.scalars(select(Lesson).order_by(Lesson.starts_at))]}


@server.tool()
def hold_place(member_id: UUID, lesson_id: UUID) -> dict[str, Any]:
    """Hold a place in a lesson. It is not booked until it is confirmed."""
    with sessions.begin() as session:
        if session.get(Member, member_id) is None or session.get(Lesson, lesson_id) is None:
            raise ToolError("There is no such member or lesson.")
        session.add(booking := Booking(member_id=member_id, lesson_id=lesson_id))
        session.flush()
        return booking.shown()


@server.tool()
def confirm_booking(booking_id: UUID) -> dict[str, Any]:
    """Confirm a held place, for one credit."""
    with sessions.begin() as session:
        return _move(session, booking_id, "held", "confirmed", credits=-1)


@server.tool()
def cancel_booking(booking_id: UUID) -> dict[str, Any]:
    """Cancel a confirmed booking, and give its credit back."""
    with sessions.begin() as session:
        return _move(session, booking_id, "confirmed", "cancelled", credits=1)


def _move(session: Session, booking_id: UUID, old: str, new: str, *, credits: int) -> dict[str, Any]:
    if (booking := session.get(Booking, booking_id)) is None or booking.status != old:
        raise ToolError(f"There is no such {old} booking.")
    member = session.get_one(Member, booking.member_id)
    if member.credits + credits < 0:
        raise ToolError("The member has no credit left.")
    booking.status = new
    member.credits += credits
    return booking.shown() | {"credits_left": member.credits}


if __name__ == "__main__":
    server.run()
